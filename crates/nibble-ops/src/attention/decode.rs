//! The few-token kernel, `kernels/attention/decode.cu`. Its launch does not depend on the sequences' lengths.

use nibble_device::KernelSpec;
use nibble_graph::DataType;
use nibble_graph::nodes::BlockLayout;

use super::problem::{Problem, Rows};
use super::{CHUNK_TILES, quantized};
use crate::persistent::{self, Kind, Phase};
use crate::{Buffer, Call, Place, Planner, Target};

pub(super) const MOST_TOKENS: usize = 16;
/// The most tokens in a step whose products are GEMVs, which leave exactly one place on each multiprocessor.
const MOST_CHAINED: usize = 8;
/// The most channels of a query tile with which a block needs only half of a multiprocessor's registers.
const MOST_SHARING_CHANNELS: usize = 2048;

/// Whether the launch is one of a chain that overlaps from end to end.
pub(super) fn is_chained(problem: &Problem) -> bool {
    problem.batch * problem.tokens <= MOST_CHAINED
}

fn reads_codes(problem: &Problem) -> bool {
    problem.settings.quantized.is_some() && !quantized::is_opaque(problem)
}

/// How many blocks fit on a multiprocessor.
fn resident_blocks(target: &Target, problem: &Problem) -> usize {
    1 + usize::from(target.shares_multiprocessors() && problem.head_size * columns(problem) <= MOST_SHARING_CHANNELS)
}

/// Whether it takes all of a rectangular step. It takes the short sequences of any ragged one.
pub(super) fn serves(problem: &Problem) -> bool {
    problem.longest() <= MOST_TOKENS
        && (problem.paging.is_some() || query_tiles(problem, columns(problem)) <= Buffer::COUNTERS)
}

fn columns(problem: &Problem) -> usize {
    if problem.usual_columns() <= 8 { 8 } else { 16 }
}

/// Of a rectangular step.
fn query_tiles(problem: &Problem, columns: usize) -> usize {
    problem.batch * problem.settings.kv_heads * problem.usual_columns().div_ceil(columns)
}

/// How many blocks share a query tile's keys: as many as make a long context clearly quicker on this many blocks.
fn splits(query_tiles: usize, blocks: usize) -> usize {
    let time = |splits: usize| (query_tiles * splits).div_ceil(blocks) as f32 / splits as f32;
    (2..=(blocks / query_tiles).clamp(8, 64))
        .fold(1, |best, splits| if time(splits) < 0.92 * time(best) { splits } else { best })
}

/// The pieces in which a decode kernel takes its work, as `kernels/attention/decode_work.cuh` describes them.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub blocks: usize,
    pub columns: usize,
    pub tile_keys: usize,
    /// 0 if chunks may end anywhere.
    pub chunk_tiles: usize,
    /// One block takes all the keys of a query tile, and the kernel takes any number of tokens.
    pub whole: bool,
}

impl Tiling {
    pub fn of_floats(target: &Target, problem: &Problem) -> Self {
        let chunk_tiles = if target.batch_invariant { CHUNK_TILES } else { 0 };
        // In the chain the second place is the next launch's. Outside it a second block reads on while the first one waits
        // at a barrier, prepares a token or merges. For floats that pays only if it costs no further split of the keys.
        let sequences = problem.paging.map_or(problem.batch, |paging| paging.sequences.min(problem.tokens));
        let is_busy = sequences * problem.settings.kv_heads > target.multiprocessors || reads_codes(problem);
        let each = if sequences > MOST_CHAINED && is_busy { resident_blocks(target, problem) } else { 1 };
        let blocks = each * target.multiprocessors;
        Self { blocks, columns: columns(problem), tile_keys: problem.tile_keys(), chunk_tiles, whole: false }
    }

    /// Appends a `Schedule`, the output and a `Merging`, and lists the early reads.
    pub fn append(self, planner: &mut Planner<'_>, problem: &Problem, mut call: Call, fused: bool) -> Call {
        call.early_reads.extend([problem.spans.buffer, Buffer::Fault]);
        call.early_reads.extend(problem.paging.and_then(|paging| paging.tasks).map(|tasks| tasks.buffer));
        if fused {
            let others = problem.head_constants.into_iter().chain(problem.cache_scales);
            let others = others.chain([problem.paging.map(|paging| paging.table)]).flatten();
            call.early_reads.extend(problem.caches.into_iter().chain(others).map(|place| place.buffer));
        }

        let (target, blocks) = (planner.target, self.blocks);
        // Behind a prefill kernel, or with both places taken, there is no chain to keep in balance.
        let holds_place =
            target.shares_multiprocessors() && blocks == target.multiprocessors && problem.longest() <= MOST_TOKENS;
        let fixed_chunks =
            |rows: usize| (self.chunk_tiles > 0).then(|| rows.div_ceil(self.chunk_tiles * self.tile_keys));
        let (call, merges, merge_spacing) = if let Some(paging) = problem.paging {
            let rows = (paging.columns * problem.cache_rows).min(problem.window() + MOST_TOKENS);
            let spacing = fixed_chunks(rows).map_or(1, |chunks| chunks + 1);
            let schedule = |call: Call| {
                call.reads("tasks", paging.tasks)
                    .int("chunk_tiles", self.chunk_tiles)
                    .int("merge_spacing", spacing)
                    .flag("holds_place", holds_place)
            };
            (call.nested("schedule", schedule), if self.whole { 0 } else { 2 * blocks }, spacing)
        } else {
            let query_tiles = query_tiles(problem, self.columns);
            let splits = if self.whole || query_tiles > Buffer::COUNTERS { 1 } else { splits(query_tiles, blocks) };
            // A power of two, so that a growing cache seldom changes the plan's layout.
            let spacing = fixed_chunks(problem.cache_rows).map_or(splits, |chunks| chunks.next_power_of_two() + 1);
            let schedule = |call: Call| {
                call.int("column_groups", problem.usual_columns().div_ceil(self.columns))
                    .int("splits", splits)
                    .int("chunk_tiles", self.chunk_tiles)
                    .int("merge_spacing", spacing)
                    .flag("holds_place", holds_place)
            };
            (call.nested("schedule", schedule), if spacing > 1 { query_tiles } else { 0 }, spacing)
        };
        let bytes = merges * merge_spacing * self.columns * (problem.head_size * 4 + 16);
        let partials = if bytes > 0 { planner.scratch(DataType::U8, &[bytes]).place } else { None };
        call.writes_vectors("y", problem.y).nested("merging", |call| {
            call.writes("partials", partials).writes("arrivals", Place::from(Buffer::Counters))
        })
    }
}

/// Without `prepared` queries each sequence has one token, and the kernel also prepares it.
pub(super) fn plan(planner: &mut Planner<'_>, problem: &Problem, prepared: Option<Rows>) {
    let (target, tiling) = (planner.target, Tiling::of_floats(planner.target, problem));
    let kernel = kernel(target, problem, tiling, prepared.is_none())
        .with("BLOCKS", resident_blocks(target, problem))
        .with("SHARED_BYTES", target.half_shared());
    let call =
        Call::new(kernel, [tiling.blocks, 1, 1], 256).shared_at_least(target.half_shared()).traffic(problem.traffic());
    let call = append_arguments(planner, problem, tiling, call, prepared);
    planner.launch(call);
}

/// The same as a phase of the one-kernel step, which prepares any number of tokens. Its ring takes bulk copies.
pub(super) fn phase(planner: &mut Planner<'_>, problem: &Problem, replaces: usize) -> Option<Phase> {
    let (target, tiling) = (planner.target, Tiling::of_floats(planner.target, problem));
    if tiling.blocks != target.multiprocessors {
        return None;
    }
    let sequence_tokens =
        if problem.longest() == 1 { 1 } else { persistent::token_class(problem.batch * problem.tokens) };
    let kernel = kernel(target, problem, tiling, true).with("SEQUENCE_TOKENS", sequence_tokens);
    phase_of(planner, problem, replaces, kernel, |planner, call| append_arguments(planner, problem, tiling, call, None))
}

/// The phase of a decode kernel with these parameters, whose arguments `append` gives.
pub(super) fn phase_of(
    planner: &mut Planner<'_>,
    problem: &Problem,
    replaces: usize,
    kernel: KernelSpec,
    append: impl FnOnce(&mut Planner<'_>, Call) -> Call,
) -> Option<Phase> {
    let (tokens, [(q, _), (k, _), (v, _)]) = (problem.batch * problem.tokens, problem.projections);
    let is_served = tokens <= persistent::MOST_TOKENS
        && problem.paging.is_none_or(|paging| paging.layout == BlockLayout::HeadMajor)
        && [k.buffer, v.buffer] == [q.buffer; 2];
    if !is_served {
        return None;
    }
    let scratch = planner.buffers().len();
    let record = Phase::record(kernel).nested("decode", |call| append(planner, call)).flag("as_before", false);
    let rows = |place| persistent::Rows { place, width: problem.settings.heads * problem.head_size };
    let kind = Kind::Attention {
        partials: planner.buffers().get(scratch).copied(),
        lengths: [Some(problem.spans), problem.paging.and_then(|paging| paging.tasks)],
        sizes: [problem.settings.kv_heads, problem.settings.group(), problem.window()],
    };
    Some(Phase { replaces, kind, record, tokens, input: rows(q), residual: None, result: rows(problem.y), lead: None })
}

fn kernel(target: &Target, problem: &Problem, tiling: Tiling, fused: bool) -> KernelSpec {
    let kernel = problem.kernel("attention/decode.cu", "attention_decode");
    let kernel = problem
        .with_softmax(problem.with_head(kernel, fused))
        .with("COLUMNS", tiling.columns)
        .with("FUSED", u8::from(fused));
    // The prefill kernels see scaled and rounded entries, so the same bits need those here too.
    if reads_codes(problem) && !target.batch_invariant { kernel.with("FOLDED", true) } else { kernel }
}

/// Appends the fields of `DecodeParams`.
fn append_arguments(
    planner: &mut Planner<'_>,
    problem: &Problem,
    tiling: Tiling,
    call: Call,
    prepared: Option<Rows>,
) -> Call {
    let call = problem.append_inputs(problem.append(call), prepared.map_or(problem.projections, |rows| [rows; 3]));
    problem.append_scales(tiling.append(planner, problem, problem.append_scoring(call), prepared.is_none()))
}

#[cfg(test)]
mod tests {
    use super::splits;

    #[test]
    fn few_query_tiles_are_split_until_they_fill_the_gpu() {
        assert_eq!([4, 8, 64, 128, 256].map(|query_tiles| splits(query_tiles, 132)), [33, 16, 2, 1, 1]);
        assert!(splits(136, 132) > 2, "just over one wave would leave the second nearly empty");
    }
}
