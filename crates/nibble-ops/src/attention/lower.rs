//! Gives attention nodes that share their lengths one `Lengths` node, so that a step checks them once, before any cache
//! changes, and a growing mask touches no attention launch.

use anyhow::Context;
use nibble_graph::{DataType, Graph, INTERNAL_DOMAIN, MICROSOFT_DOMAIN, NIBBLE_DOMAIN, Node, ValueId, packed};

use super::lengths;
use super::settings::{Settings, slot};

/// Turns each GroupQueryAttention into an internal `Attention` node, whose two length inputs come from a `Lengths`.
/// So it does with a PackedAttention, whose attributes then tell it apart.
pub(crate) fn lower(graph: &mut Graph<'_>) -> anyhow::Result<()> {
    let mut nodes: Vec<Node<'_>> = Vec::with_capacity(graph.nodes.len() + 1);
    // For each value that a node produces, that node's position in `nodes`.
    let mut produced_at = vec![None; graph.values.len()];
    let mut checkers: Vec<usize> = Vec::new();
    for mut node in std::mem::take(&mut graph.nodes) {
        if node.is(MICROSOFT_DOMAIN, "GroupQueryAttention") || node.is(NIBBLE_DOMAIN, packed::OP_TYPE) {
            let settings =
                Settings::of(graph, &node).with_context(|| format!("{} node {:?}", node.op_type, node.name))?;
            let if_rotary = |slot| node.input(slot).filter(|_| settings.rotary);
            let shared = [node.input(slot::LENGTHS), node.input(slot::TOTAL), if_rotary(slot::POSITIONS)];
            let own = [node.input(slot::PAST_KEY), if_rotary(slot::COS)];
            let ready = |at: usize| own.iter().flatten().all(|id: &ValueId| produced_at[id.0] < Some(at));
            let joined = checkers.iter().copied().find(|&at| nodes[at].inputs[..3] == shared && ready(at));
            let at = joined.unwrap_or_else(|| {
                let spans = graph.add_intermediate(format!("{}/spans", node.name), DataType::I32);
                nodes.push(Node {
                    domain: INTERNAL_DOMAIN.into(),
                    op_type: "Lengths".into(),
                    inputs: [&shared[..], &[node.input(slot::QUERY)]].concat(),
                    outputs: vec![Some(spans)],
                    attributes: Default::default(),
                    ..node.clone()
                });
                checkers.push(nodes.len() - 1);
                nodes.len() - 1
            });
            let sizes = Some(graph.add_intermediate(format!("{}/sizes", node.name), DataType::I64));
            nodes[at].inputs.extend(own);
            nodes[at].outputs.push(sizes);
            lengths::note(&mut nodes[at], &settings);
            node.inputs[slot::LENGTHS] = nodes[at].output(0);
            node.inputs[slot::TOTAL] = sizes;
            node.domain = INTERNAL_DOMAIN.into();
            node.op_type = "Attention".into();
        }
        node.outputs.iter().flatten().for_each(|id| produced_at[id.0] = Some(nodes.len()));
        nodes.push(node);
    }
    graph.nodes = nodes;
    Ok(())
}
