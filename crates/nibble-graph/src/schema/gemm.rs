//! MatMul, Gemm and TreeGemm.

use anyhow::Result;

use super::{FLOATS, input_type, limit_slots, optional_input_type};
use crate::{Attributes, DataType, Graph, NIBBLE_DOMAIN, Node};

/// `alpha * A * B + beta * C`. MatMul is the case with no transposes and no C, and it alone has batches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemm {
    pub dtype: DataType,
    pub batched: bool,
    /// TreeGemm, which has no factors and no C, and adds in the tree's order whatever the option `gemm` says.
    pub tree: bool,
    pub transpose_a: bool,
    pub transpose_b: bool,
    pub alpha: f32,
    pub beta: f32,
}

impl Gemm {
    pub fn read(graph: &Graph<'_>, node: &Node<'_>) -> Result<Self> {
        let (batched, tree) = (node.op_type == "MatMul", node.is(NIBBLE_DOMAIN, "TreeGemm"));
        limit_slots(node, if batched || tree { 2 } else { 3 }, 1)?;
        let dtype = input_type(graph, node, 0, if tree { &[DataType::BF16] } else { FLOATS })?;
        input_type(graph, node, 1, &[dtype])?;
        optional_input_type(graph, node, 2, &[dtype])?;
        let attributes = Attributes::of(node);
        let mut gemm = Self { dtype, batched, tree, transpose_a: false, transpose_b: false, alpha: 1.0, beta: 1.0 };
        if !batched {
            gemm.transpose_a = attributes.switch("transA", false)?;
            gemm.transpose_b = attributes.switch("transB", false)?;
        }
        if !batched && !tree {
            gemm.alpha = attributes.float("alpha", 1.0)?;
            gemm.beta = attributes.float("beta", 1.0)?;
        }
        attributes.finish()?;
        Ok(gemm)
    }
}
