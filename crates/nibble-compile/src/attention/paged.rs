//! Gives the PagedAttention nodes of a step one `PagedLengths` node, so that all their tables are checked before any
//! cache changes, and lets layers that are alike share their work lists.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use nibble_graph::nodes::{
    Attention, AttentionOperands, CacheView, ExactKeys, PagedCache, PagedLengths, Pages, TableCheck, WorkLists,
};
use nibble_graph::schema::PagedAttention;
use nibble_graph::{DataType, Graph, Node};

use super::head_norms;
use crate::site::{Position, rewrite};

/// A `PagedLengths` node that is still gathering its tables. It stands before the first attention node that it serves.
struct Checker {
    at: Position,
    lengths: PagedLengths,
}

/// Turns each PagedAttention into an [`Attention`] behind a [`PagedLengths`].
pub(crate) fn lower(graph: &mut Graph<'_>) -> Result<()> {
    if !graph.nodes.iter().any(PagedAttention::describes) {
        return Ok(());
    }
    check_nodes(graph)?;
    // Nothing reads a computed length or table until the checkers are complete. As outputs, they stay meanwhile.
    let paged = graph.nodes.iter().filter(|node| PagedAttention::describes(node));
    let checked = paged.filter_map(|node| PagedAttention::read(graph, node).ok()).flat_map(|node| node.inputs.values());
    let (outputs, checked): (_, Vec<_>) = (graph.outputs.len(), checked.flatten().collect());
    graph.outputs.extend(checked);
    // By `cumulative_sequence_length`, in the order in which they run.
    let mut checkers: HashMap<_, Vec<Checker>> = HashMap::new();
    let (mut tables, mut work_lists) = (HashMap::new(), HashMap::new());
    rewrite(graph, |site| {
        let node = Some(site.node()).filter(|node| PagedAttention::describes(node))?;
        let PagedAttention { mut settings, mut operands, layout, inputs } =
            PagedAttention::read(site.graph, node).ok()?;
        let name = node.name.clone();
        let mut nodes = head_norms::absorb(site, &mut settings, &mut operands);
        let rotary_table = operands.tables.filter(|_| settings.rotary).map(|[cos, _]| cos);
        let exact_keys = ExactKeys::of(&settings, &operands);
        let cache = PagedCache { keys: operands.past?[0], rotary_table, exact_keys, layout, window: settings.window };
        // A checker cannot serve a node that gets one of these from further on.
        let needs = inputs.values().into_iter().chain(cache.values()).flatten();
        let ready = needs.filter_map(|id| site.position(id)).max();
        let candidates = checkers.entry(inputs.offsets).or_default();
        let index = candidates.partition_point(|checker| Some(checker.at) <= ready);
        let mut output = |role, dtype| site.graph.add_intermediate(format!("{name}/{role}"), dtype);
        if index == candidates.len() {
            let lengths =
                PagedLengths { step: operands.query, tables: Vec::new(), tokens: output("tokens", DataType::I64) };
            nodes.push(Node::from_typed(&name, lengths.clone()));
            candidates.push(Checker { at: site.at, lengths });
        }
        let lengths = &mut candidates[index].lengths;
        let table = *tables.entry((lengths.tokens, inputs)).or_insert_with(|| {
            let (spans, slots) = (output("spans", DataType::I32), output("slots", DataType::I32));
            let longest = output("longest", DataType::I64);
            lengths.tables.push(TableCheck { inputs, caches: Vec::new(), spans, slots, longest });
            lengths.tables.len() - 1
        });
        lengths.tables[table].caches.push(cache);
        let TableCheck { spans, slots, longest, .. } = lengths.tables[table];

        let work = *work_lists
            .entry((spans, settings.window, settings.causal, settings.heads, settings.kv_heads, settings.packed))
            .and_modify(|work: &mut WorkLists| work.made_here = false)
            .or_insert_with(|| WorkLists {
                lists: output("work", DataType::U8),
                purpose: output("purpose", DataType::I64),
                made_here: true,
            });
        let (block_table, has_slot_mapping) = (inputs.block_table, inputs.slot_mapping.is_some());
        let cache = CacheView::Paged(Pages { layout, block_table, has_slot_mapping, slots, longest, work });
        nodes.push(Node::from_typed(name, Attention { settings, operands, spans, tokens: lengths.tokens, cache }));
        Some(nodes)
    });

    let all = checkers.into_values().flatten();
    let mut by_tokens: HashMap<_, _> = all.map(|checker| (checker.lengths.tokens, checker.lengths)).collect();
    rewrite(graph, |site| site.becomes(by_tokens.remove(&site.typed::<PagedLengths>()?.tokens)?));
    graph.outputs.truncate(outputs);
    Ok(())
}

fn check_nodes(graph: &Graph<'_>) -> Result<()> {
    let read: HashSet<_> =
        graph.nodes.iter().flat_map(|node| node.inputs.iter().flatten()).chain(&graph.outputs).collect();
    let check = |node| {
        let AttentionOperands { present: updated, recent, .. } = PagedAttention::read(graph, node)?.operands;
        // Inputs are never written, so the step's rows would be lost.
        ensure!(
            updated.iter().flatten().all(|id| read.contains(id)),
            "key_cache_out and value_cache_out must be outputs of the model, to be bound to the caches' memory"
        );
        ensure!(
            recent.is_none_or(|recent| read.contains(&recent.present)),
            "present_recent must be an output of the model"
        );
        Ok(())
    };
    let mut paged = graph.nodes.iter().filter(|node| PagedAttention::describes(node));
    paged.try_for_each(|node| check(node).with_context(|| format!("{} node {:?}", node.op_type, node.name)))
}
