//! SkipSimplifiedLayerNormalization and SkipLayerNormalization.

use anyhow::{Context, Result, ensure};

use super::{FLOATS, input_type, limit_slots, optional_input_type};
use crate::{Attributes, DataType, Graph, Node, ValueId};

/// A norm over the last axis of a sum.
pub struct SkipNorm {
    pub dtype: DataType,
    /// Whether it is an RMS norm.
    pub simplified: bool,
    /// The input, the skip and perhaps a bias, added in this order.
    pub terms: Vec<ValueId>,
    /// The gain, and perhaps a shift.
    pub weights: Vec<ValueId>,
    pub epsilon: f32,
    pub output: ValueId,
    pub sum: Option<ValueId>,
}

impl SkipNorm {
    pub fn read(graph: &Graph<'_>, node: &Node<'_>) -> Result<Self> {
        let simplified = node.op_type == "SkipSimplifiedLayerNormalization";
        let bias_slot = if simplified { 3 } else { 4 };
        limit_slots(node, bias_slot + 1, 4)?;
        ensure!(node.output(1).or(node.output(2)).is_none(), "the mean and deviation outputs are not supported");
        let dtype = input_type(graph, node, 0, FLOATS)?;
        for slot in 1..3 {
            input_type(graph, node, slot, &[dtype])?;
        }
        for slot in 3..=bias_slot {
            optional_input_type(graph, node, slot, &[dtype])?;
        }
        let attributes = Attributes::of(node);
        let epsilon = attributes.float("epsilon", 1e-12)?;
        attributes.finish()?;
        Ok(Self {
            dtype,
            simplified,
            terms: [0, 1, bias_slot].into_iter().filter_map(|slot| node.input(slot)).collect(),
            weights: (2..bias_slot).filter_map(|slot| node.input(slot)).collect(),
            epsilon,
            output: node.output(0).context("output 0 is missing")?,
            sum: node.output(3),
        })
    }
}
