//! The exact rows of format version 2, `kernels/packed/recent.cuh`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use nibble_device::KernelSpec;
use nibble_graph::DataType;
use nibble_graph::nodes::{CacheLength, ExactKeys, TableCheck};
use nibble_graph::packed::{SPARE_TOKENS, recent_shape};

use super::Packed;
use crate::attention::copy_heads;
use crate::attention::problem::{Problem, dense};
use crate::strided::blocks;
use crate::{Call, Place, Planner, Tensor};

#[derive(Clone, Copy)]
pub(super) struct Recent {
    /// The newest tokens that a query sees exactly.
    pub tokens: usize,
    /// `present_recent`, which holds the past's rows when the step begins.
    pub rows: Place,
    /// `recent_slots`, whose shape `PagedLengths` has checked.
    pub slots: Option<Place>,
    slot_columns: usize,
    /// The step's own rows, where they take a launch of their own.
    pub fresh: Option<Place>,
}

impl Recent {
    /// Checks `past_recent`, and copies it to the present unless the two turn out to share their memory.
    pub fn new(planner: &mut Planner<'_>, problem: &Problem) -> Result<Option<Self>> {
        let Some((tokens, ids)) = problem.settings.recent.zip(problem.operands.recent) else { return Ok(None) };
        let given = &planner.input(ids.past)?.shape;
        let sequences = if problem.paging.is_some() { given.first().copied().unwrap_or(0) } else { problem.batch };
        let [rows, width] = recent_shape(tokens, problem.head_size)?;
        let shape = [sequences, problem.settings.kv_heads, rows, width];
        let past = dense(planner, Some(ids.past), "past_recent", &shape)?;
        let present = planner.output(ids.present, DataType::F16, &shape).address()?;
        let (heads, row_bytes) = (blocks(sequences * shape[1], 1)?, DataType::F16.bytes(width));
        ensure!(heads > 0 || problem.batch * problem.tokens == 0, "past_recent has no slots");
        let call = copy_heads([heads, 4, 1], past, present, [rows; 2], ("Vector", row_bytes / 16));
        planner.launch(call.traffic(2 * heads * rows * row_bytes));
        let slots = planner.optional(ids.slots);
        let (slot_columns, slots) = (slots.map_or(0, |slots| slots.shape[1]), planner.contiguous_place(slots)?);
        Ok(Some(Self { tokens, rows: present, slots, slot_columns, fresh: None }))
    }
}

/// Refuses a step for which a sequence has gone back too far, by `kernels/packed/check.cu`. Layers with equally many
/// exact rows lose them together, so only the last is looked at: its keys depend most on their context.
pub(in crate::attention) fn check_exact_rows(
    planner: &mut Planner<'_>,
    caches: &[CacheLength],
    spans: &Tensor,
) -> Result<()> {
    let layers = caches.iter().filter_map(|cache| cache.exact_keys.zip(cache.past_keys));
    for (exact, keys) in layers.map(|layer| (layer.0.tokens, layer)).collect::<BTreeMap<_, _>>().into_values() {
        let (keys, rows, batch) = (planner.input(keys)?, planner.input(exact.rows)?, spans.shape[0]);
        if keys.shape.first() != Some(&batch) || rows.shape.first() != Some(&batch) {
            continue;
        }
        if let Some(call) = check_call(planner, "packed/check.cu", exact, keys, spans, batch)? {
            planner.launch(call.int("cache_rows", keys.shape[2]));
        }
    }
    Ok(())
}

/// The same for a ragged step, by `kernels/packed/check_paged.cu`. It looks at the first of such layers, whose keys differ
/// least between two computations of a shared prefix.
pub(in crate::attention) fn check_paged_exact_rows(
    planner: &mut Planner<'_>,
    table: &TableCheck,
    spans: &Tensor,
) -> Result<()> {
    let Some(slots) = planner.optional(table.inputs.recent_slots) else { return Ok(()) };
    let block_table = planner.input(table.inputs.block_table)?;
    let layers = table.caches.iter().rev().filter_map(|cache| {
        let exact = cache.exact_keys?;
        Some(((exact.tokens, exact.tokens.min(cache.window.unwrap_or(usize::MAX))), (exact, cache.keys)))
    });
    for ((_, seen), (exact, keys)) in layers.collect::<BTreeMap<_, _>>() {
        let keys = planner.input(keys)?;
        if let Some(call) = check_call(planner, "packed/check_paged.cu", exact, keys, spans, slots.shape[0])? {
            let call = call
                .reads("table", planner.contiguous_place(block_table)?)
                .reads("slots", planner.contiguous_place(slots)?)
                .int("columns", block_table.shape[1])
                .int("slot_columns", slots.shape[1]);
            planner.launch(call.int("block_size", keys.shape[2]).int("seen", seen));
        }
    }
    Ok(())
}

/// A check's call, as far as both have the same arguments. There is none for shapes that the attention node will refuse.
fn check_call(
    planner: &mut Planner<'_>,
    source: &'static str,
    exact: ExactKeys,
    keys: &Tensor,
    spans: &Tensor,
    sequences: usize,
) -> Result<Option<Call>> {
    let rows = planner.input(exact.rows)?;
    let (&[_, kv_heads, _, row_bytes], &[_, heads, kept, width]) = (&keys.shape[..], &rows.shape[..]) else {
        return Ok(None);
    };
    let padded = width / 2;
    let wanted = (exact.format.row_bytes(padded).ok(), recent_shape(exact.tokens, padded).ok());
    if heads != kv_heads || wanted != (Some(row_bytes), Some([kept, width])) {
        return Ok(None);
    }
    let kernel = KernelSpec::new(source, "packed_check").with("ELEMENT", "f16").with("HEAD", padded);
    let kernel = kernel.with("KEY_BITS", exact.format.bits()).with("VALUE_BITS", 8).with("RECENT", exact.tokens);
    let call = Call::new(kernel, [blocks(sequences * kv_heads, 1)?, 1, 1], 32)
        .reads("spans", spans.place)
        .reads("keys", planner.contiguous_place(keys)?)
        .reads_vectors("rows", planner.contiguous_place(rows)?)
        .check(
            "gone_back",
            "a sequence goes on from {value} tokens, but past_recent does not hold the newest of those. With \
             recent_tokens it can go back by at most {limit} from the longest that it has been; start it anew",
        );
    Ok(Some(call.int("kv_heads", kv_heads)))
}

impl Packed<'_> {
    /// Appends a `Recent`.
    pub(super) fn append_recent(&self, call: Call) -> Call {
        call.nested("recent", |call| {
            call.writes_vectors("rows", self.recent.map(|recent| recent.rows))
                .reads_vectors("fresh", self.recent.and_then(|recent| recent.fresh))
                .reads("slots", self.recent.and_then(|recent| recent.slots))
                .int("slot_columns", self.recent.map_or(0, |recent| recent.slot_columns))
        })
    }

    /// Updates the rings of the sequences whose steps are too long for the decode kernel to do it.
    pub(super) fn keep_recent(&self, planner: &mut Planner<'_>) -> Result<()> {
        let problem = self.problem;
        let Some(recent) = self.recent.filter(|_| problem.longest() > SPARE_TOKENS) else { return Ok(()) };
        let sequences = problem.paging.map_or(problem.batch, |paging| paging.sequences);
        let heads = blocks(sequences * problem.settings.kv_heads, 1)?;
        let rows = (sequences * recent.tokens).min(problem.batch * problem.tokens) * problem.settings.kv_heads;
        let call = Call::new(self.kernel("packed/keep.cu", "packed_keep"), [heads, 1, 1], 512)
            .traffic(2 * DataType::F16.bytes(rows * 2 * self.padded));
        planner.launch(self.append_recent(problem.append(call)));
        Ok(())
    }
}
