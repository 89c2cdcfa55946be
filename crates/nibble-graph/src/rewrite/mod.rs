//! Rewrites from a model's operators to the ones that run.
//!
//! A rule looks at one node, the last of its pattern, and returns the nodes that take its place. The nodes that it made
//! needless are then dropped, so the order stays topological and a value that others still read is still computed.

mod constants;
mod fusion;
mod gate;
mod lookup;
mod recode;
mod site;
#[cfg(test)]
mod tests;
mod weights;

use anyhow::{Context, Result};

use self::site::{Rule, Site, apply};
use crate::schema::{MatMulNBits, SkipNorm};
use crate::{Attribute, Graph, MICROSOFT_DOMAIN, Node};

/// Turns products with constant weights into `Linear`, look-ups in such weights into `Lookup`, `If` into `Choose`, and
/// norms with a skip into their parts. Fails for weights that cannot be read as their node describes them.
///
/// Unless `pack_dense`, products with unquantised weights stay MatMul and Gemm.
pub fn lower(graph: &mut Graph<'_>, pack_dense: bool) -> Result<()> {
    graph.drop_dead_nodes();
    apply(graph, constants::fold);
    for node in graph.nodes.iter().filter(|node| node.is(MICROSOFT_DOMAIN, "MatMulNBits")) {
        let verified = MatMulNBits::read(graph, node).and_then(|form| form.verify(graph, node));
        verified.with_context(|| format!("MatMulNBits node '{}'", node.name))?;
    }
    let dense: Rule = if pack_dense { weights::dense } else { |_| None };
    for rule in [
        constants::hoist_branches,
        split_skip_norm,
        recode::dequantized_matmul,
        recode::widen_two_bits,
        weights::quantized,
        dense,
        lookup::quantized,
        lookup::trim_padding,
        lookup::dense,
    ] {
        apply(graph, rule);
    }
    weights::share_width(graph);
    Ok(())
}

/// Merges the nodes of a lowered graph into fewer launches. No result changes by a bit.
pub fn fuse(graph: &mut Graph<'_>) {
    for rule in [
        fusion::bias,
        gate::gate,
        fusion::siblings,
        fusion::residual,
        fusion::side,
        fusion::shape_of_norm,
        fusion::norm,
        fusion::mask_sum,
    ] {
        apply(graph, rule);
    }
}

/// A norm with a skip becomes additions and a norm of the rounded sum, so that each can join a neighbouring `Linear`.
fn split_skip_norm<'a>(site: &mut Site<'_, 'a>) -> Option<Vec<Node<'a>>> {
    let node = site.node();
    let with_skip = ["SkipSimplifiedLayerNormalization", "SkipLayerNormalization"];
    with_skip.iter().find(|op_type| node.is(MICROSOFT_DOMAIN, op_type))?;
    let (form, name) = (SkipNorm::read(site.graph, node).ok()?, node.name.clone());

    let mut nodes = Vec::new();
    let mut sum = form.terms[0];
    for (index, &term) in form.terms.iter().enumerate().skip(1) {
        let given = form.sum.filter(|_| index + 1 == form.terms.len());
        let next = given.unwrap_or_else(|| site.graph.add_intermediate(format!("{name}/sum{index}"), form.dtype));
        nodes.push(Node::new(&name, "", "Add", [sum, term], [next]));
        sum = next;
    }
    let op_type = if form.simplified { "SimplifiedLayerNormalization" } else { "LayerNormalization" };
    let norm = Node::new(name, "", op_type, [sum].into_iter().chain(form.weights), [form.output]);
    nodes.push(norm.with("epsilon", Attribute::Float(form.epsilon)));
    Some(nodes)
}
