//! Which operators exist, and the way from a model's graph to one that they can run.

use anyhow::{Result, bail, ensure};
use nibble_graph::schema::{Branches, MatMulNBits, SkipNorm};
use nibble_graph::{Attributes, Graph, INTERNAL_DOMAIN, MICROSOFT_DOMAIN, NIBBLE_DOMAIN, Node, packed, rewrite};

use crate::{GemmMode, Op, Target, attention, generators, hybrid, linear, norm};
use crate::{dequantize, elementwise, gather, layer_norm, matmul, matmul_nbits, reduce, rotary, slicing, views};

/// Validates a node of a prepared graph. The error is the reason for declining it.
pub fn parse(graph: &Graph<'_>, node: &Node<'_>) -> Result<Box<dyn Op>> {
    let parse = match (node.domain.as_str(), node.op_type.as_str()) {
        (INTERNAL_DOMAIN, "Linear") => linear::parse,
        (INTERNAL_DOMAIN, "Lookup") => linear::parse_lookup,
        (INTERNAL_DOMAIN, "Lengths") => attention::parse_lengths,
        (INTERNAL_DOMAIN, "Attention") | (MICROSOFT_DOMAIN, "GroupQueryAttention") => attention::parse,
        ("", "SimplifiedLayerNormalization" | "RMSNormalization") => norm::parse,
        (INTERNAL_DOMAIN, "Choose") => views::parse_choose,
        (MICROSOFT_DOMAIN, "MatMulNBits") => matmul_nbits::parse,
        (MICROSOFT_DOMAIN, "GatherBlockQuantized") => dequantize::parse_gather,
        ("" | MICROSOFT_DOMAIN, "RotaryEmbedding") | (MICROSOFT_DOMAIN | INTERNAL_DOMAIN, "MRotaryEmbedding") => {
            rotary::parse
        }
        (MICROSOFT_DOMAIN, "CausalConvWithState") => hybrid::convolution::parse,
        (MICROSOFT_DOMAIN, "LinearAttention" | "GatedDeltaNet") | (INTERNAL_DOMAIN, "DeltaRule") => {
            hybrid::recurrence::parse
        }
        (MICROSOFT_DOMAIN, "LinearAttentionGate") => hybrid::gates::parse,
        (MICROSOFT_DOMAIN, "GatedRMSNorm") => hybrid::head_norm::parse_gated,
        ("", "LpNormalization") => hybrid::head_norm::parse_lp,
        (INTERNAL_DOMAIN, "OutputGate") => hybrid::output_gate::parse,
        (INTERNAL_DOMAIN, "DeltaLayer") => hybrid::step::parse,
        (INTERNAL_DOMAIN, rotary::CHECK) => rotary::parse_check,
        (INTERNAL_DOMAIN, "Commit") => hybrid::commit::parse,
        ("", "MatMul" | "Gemm") | (NIBBLE_DOMAIN, "TreeGemm") => matmul::parse,
        ("", "DequantizeLinear") => dequantize::parse,
        ("", "LayerNormalization") => layer_norm::parse,
        ("", "Gather") => gather::parse,
        ("", "ReduceSum" | "ReduceSumSquare" | "ReduceMean" | "ReduceMax" | "ReduceMin")
        | (INTERNAL_DOMAIN, "ReduceSum") => reduce::parse,
        ("", "Identity" | "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" | "Transpose" | "Expand") => views::parse,
        ("", "Shape") => views::parse_shape,
        ("", "Range") => generators::parse_range,
        ("", "ConstantOfShape") => generators::parse_constant_of_shape,
        ("", "Tile") => generators::parse_tile,
        ("", "Slice") => slicing::parse_slice,
        ("", "Split") => slicing::parse_split,
        ("", "Concat") => slicing::parse_concat,
        _ if elementwise::has(node) => elementwise::parse,
        _ => bail!("the operator is not supported"),
    };
    parse(graph, node)
}

/// Whether a node of the model, as it stands there, can be claimed. Reads no weights.
///
/// A MatMulNBits with malformed or prepacked weights is claimed so that [`prepare`] can refuse the model. If it were
/// declined, the CPU provider would run it and give wrong answers.
pub fn check(graph: &Graph<'_>, node: &Node<'_>) -> Result<()> {
    match (node.domain.as_str(), node.op_type.as_str()) {
        (INTERNAL_DOMAIN, _) => bail!("the domain is reserved"),
        // No other provider has these, so a malformed one is claimed too, and refused with its reason.
        (NIBBLE_DOMAIN, "TreeGemm" | packed::OP_TYPE) => Ok(()),
        (MICROSOFT_DOMAIN, "MatMulNBits") => MatMulNBits::read(graph, node).map(drop),
        (MICROSOFT_DOMAIN, "SkipSimplifiedLayerNormalization" | "SkipLayerNormalization") => {
            SkipNorm::read(graph, node).map(drop)
        }
        ("", "If") => Branches::read(graph, node).map(drop),
        ("", "Constant") => {
            ensure!(Attributes::of(node).tensor("value")?.is_some(), "only the attribute value is supported");
            Ok(())
        }
        _ => parse(graph, node).map(drop),
    }
}

/// Rewrites a graph of claimed nodes so that [`parse`] takes every node.
pub fn prepare(graph: &mut Graph<'_>, target: &Target) -> Result<()> {
    rewrite::lower(graph, target.gemm == GemmMode::Invariant)?;
    if target.gemm == GemmMode::Tree {
        matmul::check_tree_types(graph)?;
    }
    attention::lower(graph)?;
    if target.fusion {
        rewrite::fuse(graph);
        hybrid::fusion::fuse(graph);
        graph.drop_dead_nodes();
        hybrid::gated_attention::fuse(graph);
    }
    hybrid::commit::defer(graph);
    if target.fusion {
        hybrid::step::enclose(graph);
    }
    graph.drop_dead_nodes();
    Ok(())
}

#[cfg(test)]
mod tests;
