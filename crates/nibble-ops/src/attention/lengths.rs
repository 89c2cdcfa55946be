//! The typed node `Lengths`.

use anyhow::{Context, Result, bail, ensure};
use nibble_device::KernelSpec;
use nibble_graph::nodes::{CacheLength, Lengths};
use nibble_graph::{DataType, Node, ValueId};

use super::packed::check_exact_rows;
use crate::{Call, Op, Planner, Tensor};

/// The limit on tokens and cache rows, which keeps the kernels' 32-bit arithmetic exact.
pub(super) const MOST: usize = 1 << 24;

struct LengthsOp {
    node: Lengths,
    needs_known: Vec<usize>,
}

pub(crate) fn parse_lengths(node: &Node<'_>, lengths: &Lengths) -> Box<dyn Op> {
    Box::new(LengthsOp { node: lengths.clone(), needs_known: node.input_slots([lengths.total]) })
}

pub(super) fn scalar(value: usize) -> Tensor {
    Tensor::known(DataType::I64, &[], [value as i64])
}

/// The value of [`CacheLength::total`], for a past of `rows` rows.
fn steady_total(cache: &CacheLength, total: usize, rows: usize) -> usize {
    match cache {
        CacheLength { uses_total: true, .. } => total,
        // It only matters whether the cache has begun to evict.
        CacheLength { sliding_cache: true, .. } => total.clamp(rows, rows + 1),
        // It only matters once the cache has to grow.
        _ => total.max(rows),
    }
}

impl Op for LengthsOp {
    fn needs_known(&self) -> &[usize] {
        &self.needs_known
    }

    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let node = &self.node;
        let (total, step) = (planner.input(node.total)?, planner.input(node.step)?);
        let &[batch, tokens, _] = &step.shape[..] else {
            bail!("the query has shape {:?}, but must be [batch, tokens, channels]", step.shape);
        };
        let Some(&[total]) = total.known.as_deref() else {
            bail!("total_sequence_length has shape {:?}, but must be one number", total.shape);
        };
        let total = usize::try_from(total).ok().filter(|total| (tokens..=MOST).contains(total)).with_context(|| {
            format!("total_sequence_length is {total}, but must be from this step's {tokens} tokens to {MOST}")
        })?;
        ensure!(batch * tokens <= MOST, "the step has {batch} x {tokens} tokens, and the limit is {MOST}");
        let last_rows = planner.contiguous(planner.input(node.last_rows)?)?;
        ensure!(last_rows.count() == batch, "seqlens_k has shape {:?}, but the batch is {batch}", last_rows.shape);
        let positions = planner.optional(node.positions).map(|positions| planner.contiguous(positions)).transpose()?;
        if let Some(shape) = positions.as_ref().map(|positions| &positions.shape) {
            ensure!(shape[..] == [batch, tokens], "position_ids has shape {shape:?}, but must be [{batch}, {tokens}]");
        }

        let (mut past_rows, mut table_rows, mut columns) = (MOST, i32::MAX as usize, MOST);
        for cache in &node.caches {
            let size = |id: Option<ValueId>, axis| planner.optional(id)?.shape.get(axis).copied();
            let rows = size(cache.past_keys, 2).unwrap_or(0);
            ensure!(rows <= MOST, "a cache has {rows} rows, and the limit is {MOST}");
            past_rows = past_rows.min(if cache.sliding_cache && total > rows { MOST } else { rows });
            columns = columns.min(if cache.uses_total { total } else { MOST });
            table_rows = size(cache.rotary_table, 0).map_or(table_rows, |rows| table_rows.min(rows));
            planner.set_output(cache.total, scalar(steady_total(cache, total, rows)));
        }

        planner.set_output(node.tokens, scalar(tokens));
        let spans = planner.output(node.spans, DataType::I32, &[batch, 2]);
        let kernel = KernelSpec::new("attention/lengths.cu", "attention_lengths");
        planner.launch(
            Call::new(kernel, [usize::from(batch * tokens > 0), 1, 1], 128)
                .reads("last_rows", last_rows.place)
                .reads("positions", positions.and_then(|positions| positions.place))
                .writes("spans", spans.place)
                .check("too_short", "a sequence's length (seqlens_k + 1) is {value}, but must be at least {limit}")
                .check(
                    "too_long",
                    "a sequence's length (seqlens_k + 1) is {value}, but the cache is full at {limit} rows",
                )
                .check(
                    "past_missing",
                    "a sequence's length (seqlens_k + 1) implies {value} past tokens, but the past has {limit} rows",
                )
                .check(
                    "beyond_total",
                    "a sequence's length (seqlens_k + 1) is {value}, but total_sequence_length is {limit}",
                )
                .check("beyond_table", "position {value} is outside the rotary table of {limit} rows")
                .int("batch", batch)
                .int("tokens", tokens)
                .flag("first_prompt", tokens == total)
                .int("cache_rows", past_rows.max(total))
                .int("past_rows", past_rows)
                .int("table_rows", table_rows)
                .int("columns", columns),
        );
        if batch * tokens > 0 { check_exact_rows(planner, &node.caches, &spans) } else { Ok(()) }
    }
}
