//! Many tokens: the rows that they see are expanded to 16 bits, still rotated, for the ordinary flash kernels.
//!
//! In format version 2 a row is exact for some of the queries and packed for others. So there are two passes, over the
//! distant keys and over the recent ones, and between them the exact rows replace the expanded ones.

use anyhow::Result;
use nibble_graph::DataType;
use nibble_graph::nodes::AttentionSettings;

use super::Packed;
use crate::attention::decode::MOST_TOKENS;
use crate::attention::prefill::{self, Part};
use crate::attention::problem::{Paging, Problem};
use crate::{Call, Place, Planner};

/// The blocks that a ragged step adds to its expanded caches, as `kernels/packed/expand.cu` describes them.
#[derive(Clone, Copy, Default)]
struct PrivateBlocks {
    table: Option<Place>,
    first: usize,
    each: usize,
    by_sequence: bool,
}

impl PrivateBlocks {
    /// Also returns the paging of the expanded caches.
    fn new(planner: &mut Planner<'_>, packed: &Packed<'_>) -> Result<(Self, Option<Paging>)> {
        let Problem { paging, tokens, cache_rows, .. } = *packed.problem;
        let Some((paging, recent)) = paging.zip(packed.recent) else { return Ok((Self::default(), paging)) };
        let table = planner.scratch(DataType::I32, &[paging.sequences, paging.columns]).address()?;
        let (each, most_long) = (1 + (recent.tokens - 1).div_ceil(cache_rows), tokens / (MOST_TOKENS + 1));
        let own = Self { table: Some(table), first: paging.blocks, each, by_sequence: paging.sequences <= most_long };
        Ok((own, Some(Paging { table, blocks: paging.blocks + each * paging.sequences.min(most_long), ..paging })))
    }
}

pub(super) fn plan(planner: &mut Planner<'_>, packed: &Packed<'_>) -> Result<()> {
    let (problem, padded) = (packed.problem, packed.padded);
    let Problem { settings, batch, tokens, cache_rows, .. } = *problem;
    let (own, paging) = PrivateBlocks::new(planner, packed)?;
    let (heads, kv_heads) = (batch * tokens * settings.heads, Problem { paging, ..*problem }.cache_heads());
    let mut scratch = |rows| planner.scratch(settings.dtype, &[rows, padded]).address();
    let queries = scratch(heads)?;
    let rotated = Problem {
        // The queries come divided by the root.
        settings: AttentionSettings { scale: Some(problem.scale() * (padded as f32).sqrt()), packed: None, ..settings },
        head_size: padded,
        paging,
        row_bytes: [settings.dtype.bytes(padded); 2],
        caches: [scratch(kv_heads * cache_rows)?, scratch(kv_heads * cache_rows)?],
        y: scratch(heads)?,
        ..*problem
    };
    packed.append(planner, Some(queries));
    expand(planner, packed, &rotated, own, false)?;
    if let Some(recent) = packed.recent {
        return attend_in_two_passes(planner, packed, &rotated, own, queries, recent.tokens);
    }
    prefill::plan(planner, &rotated, queries)?;

    let call = Call::new(problem.kernel("packed/restore.cu", "packed_restore"), [heads.div_ceil(16), 1, 1], 128)
        .traffic(settings.dtype.bytes(heads * (padded + problem.head_size)));
    planner.launch(call.reads_vectors("rotated", rotated.y).writes_vectors("y", problem.y).long("heads", heads));
    Ok(())
}

/// Fills the caches of `rotated`, as far as its window reaches: from the exact rows if `newest`.
fn expand(
    planner: &mut Planner<'_>,
    packed: &Packed<'_>,
    rotated: &Problem,
    own: PrivateBlocks,
    newest: bool,
) -> Result<()> {
    let problem = Problem { settings: rotated.settings, ..*packed.problem };
    let grid = problem.expanding_grid(4 * planner.target.multiprocessors)?;
    let kernel = packed.kernel("packed/expand.cu", "packed_expand");
    let call = if newest {
        Call::new(kernel.with("NEWEST", true), grid, 256).traffic(rotated.traffic())
    } else {
        let row_bytes: usize = [problem.row_bytes, rotated.row_bytes].as_flattened().iter().sum();
        Call::new(kernel, grid, 256).traffic(problem.cache_heads() * problem.cache_rows * row_bytes)
    };
    let call = problem.append(call).array("expanded", rotated.caches, Call::writes_vectors);
    let call = call.int("tile_keys", rotated.tile_keys()).int("least_tokens", MOST_TOKENS + 1);
    let call = call.nested("own", |call| {
        call.writes("table", own.table)
            .int("first", own.first)
            .int("each", own.each)
            .flag("by_sequence", own.by_sequence)
    });
    planner.launch(packed.append_recent(call));
    Ok(())
}

fn attend_in_two_passes(
    planner: &mut Planner<'_>,
    packed: &Packed<'_>,
    rotated: &Problem,
    own: PrivateBlocks,
    queries: Place,
    recent: usize,
) -> Result<()> {
    let Problem { settings, batch, tokens, head_size, y, .. } = *packed.problem;
    let heads = batch * tokens * settings.heads;
    let mut report = || planner.scratch(DataType::F32, &[heads, 2]).address();
    let reports = [report()?, report()?];
    // A sink counts once, when the passes are joined.
    let without_sink = AttentionSettings { smooth_softmax: false, ..rotated.settings };
    let distant = Problem { settings: without_sink, sinks: None, ..*rotated };
    let newest = Problem {
        settings: AttentionSettings { window: Some(rotated.window().min(recent)), ..without_sink },
        y: planner.scratch(settings.dtype, &[heads, packed.padded]).address()?,
        ..distant
    };
    prefill::plan_part(planner, &distant, queries, Part { lag: recent, reports: reports[0] })?;
    expand(planner, packed, &newest, own, true)?;
    prefill::plan_part(planner, &newest, queries, Part { lag: 0, reports: reports[1] })?;

    let call = Call::new(packed.problem.kernel("packed/join.cu", "packed_join"), [heads.div_ceil(8), 1, 1], 256)
        .traffic(settings.dtype.bytes(heads * (2 * packed.padded + head_size)));
    let call = rotated
        .append_scoring(call)
        .array("rotated", [distant.y, newest.y], Call::reads_vectors)
        .array("reports", reports, Call::reads_vectors)
        .writes_vectors("y", y);
    planner.launch(call.long("all_heads", heads).int("heads", settings.heads));
    Ok(())
}
