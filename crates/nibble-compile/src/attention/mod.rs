//! Gives attention nodes that share their lengths one `Lengths` node, so that a step checks them once, before any cache
//! changes, and a growing mask touches no attention launch.

mod head_norms;
pub(crate) mod paged;
pub(crate) mod pruning;

use std::collections::HashMap;

use anyhow::{Context, Result};
use nibble_graph::nodes::{Attention, CacheLength, CacheView, ExactKeys, Lengths};
use nibble_graph::schema::GroupQueryAttention;
use nibble_graph::{DataType, Graph, Node};

use crate::site::{Position, rewrite};

/// A `Lengths` node that is still gathering its caches. It stands before the first attention node that it serves.
struct Checker {
    at: Position,
    lengths: Lengths,
}

/// Turns each GroupQueryAttention and PackedAttention into an [`Attention`] behind a [`Lengths`].
pub(crate) fn lower(graph: &mut Graph<'_>) -> Result<()> {
    for node in graph.nodes.iter().filter(|node| GroupQueryAttention::describes(node)) {
        GroupQueryAttention::read(graph, node).with_context(|| format!("{} node {:?}", node.op_type, node.name))?;
    }
    // By the values that they check, in the order in which they run.
    let mut checkers: HashMap<_, Vec<Checker>> = HashMap::new();
    rewrite(graph, |site| {
        let node = Some(site.node()).filter(|node| GroupQueryAttention::describes(node))?;
        let GroupQueryAttention { mut settings, mut operands, seqlens_k, total } =
            GroupQueryAttention::read(site.graph, node).ok()?;
        let name = node.name.clone();
        let mut nodes = head_norms::absorb(site, &mut settings, &mut operands);
        let positions = operands.positions.filter(|_| settings.rotary);
        let past_keys = operands.past.map(|[keys, _]| keys);
        let rotary_table = operands.tables.filter(|_| settings.rotary).map(|[cos, _]| cos);
        let exact_keys = ExactKeys::of(&settings, &operands);
        // A checker needs these three, so it cannot serve a node that gets them from further on.
        let needed = [past_keys, rotary_table, exact_keys.map(|exact| exact.rows)];
        let ready = needed.into_iter().flatten().filter_map(|id| site.position(id)).max();
        let candidates = checkers.entry((seqlens_k, total, positions)).or_default();
        let index = candidates.partition_point(|checker| Some(checker.at) <= ready);
        let mut output = |role, dtype| site.graph.add_intermediate(format!("{name}/{role}"), dtype);
        let own_total = output("total", DataType::I64);
        if index == candidates.len() {
            let (spans, tokens) = (output("spans", DataType::I32), output("tokens", DataType::I64));
            let (step, caches) = (operands.query, Vec::new());
            let lengths = Lengths { last_rows: seqlens_k, total, positions, step, caches, spans, tokens };
            nodes.push(Node::from_typed(&name, lengths.clone()));
            candidates.push(Checker { at: site.at, lengths });
        }
        let Lengths { caches, spans, tokens, .. } = &mut candidates[index].lengths;
        let (sliding_cache, uses_total) = (settings.sliding_cache, settings.uses_total());
        caches.push(CacheLength { past_keys, rotary_table, exact_keys, sliding_cache, uses_total, total: own_total });
        let cache = CacheView::Contiguous { total: own_total };
        let attention = Attention { settings, operands, spans: *spans, tokens: *tokens, cache };
        nodes.push(Node::from_typed(name, attention));
        Some(nodes)
    });

    let all = checkers.into_values().flatten();
    let mut by_spans: HashMap<_, _> = all.map(|checker| (checker.lengths.spans, checker.lengths)).collect();
    rewrite(graph, |site| site.becomes(by_spans.remove(&site.typed::<Lengths>()?.spans)?));
    Ok(())
}
