//! The many-token kernels, `kernels/attention/prefill*.cu`.

use anyhow::{Result, ensure};
use nibble_device::TensorMap;
use nibble_graph::nodes::BlockLayout;

use super::problem::Problem;
use super::{CHUNK_TILES, decode};
use crate::strided::blocks;
use crate::{Call, Place, Planner, Target};

fn takes_wgmma(target: &Target, head_size: usize) -> bool {
    // The widest heads leave no shared memory for the merged chunks of the fixed order.
    target.warpgroup_mma && (matches!(head_size, 64 | 128) || head_size == 256 && !target.batch_invariant)
}

/// The queries that a block takes at once, where the kernel sees heads of this size.
pub(super) fn run_tokens(target: &Target, problem: &Problem, head_size: usize) -> usize {
    let fills_gpu = problem.batch * problem.settings.heads * problem.tokens.div_ceil(128) >= target.multiprocessors;
    if fills_gpu || takes_wgmma(target, head_size) { 128 } else { 64 }
}

/// Whether the kernel can normalise and rotate the queries, as `kernels/attention/prefill_queries.cuh` does.
pub(super) fn can_prepare_queries(target: &Target, problem: &Problem) -> bool {
    let Problem { settings, head_size, .. } = *problem;
    let is_plain = problem.rotary == head_size && !settings.interleaved && settings.gated.is_none();
    let is_taken = problem.takes_tensor_cores() && !decode::serves(problem) && problem.paging.is_none();
    target.fusion && takes_wgmma(target, head_size) && head_size <= 128 && is_plain && is_taken && !problem.borrowed
}

/// How many of the longest runs `find_task` in the kernel deals by KV head: as many as fill an even number of rounds.
fn paired_runs(problem: &Problem, runs: usize, blocks: usize) -> usize {
    let tasks = problem.batch * problem.settings.heads;
    let fills = |runs: &usize| (runs * tasks).is_multiple_of(2 * blocks);
    // A ragged step's runs have any lengths, and a batch's sequences may too.
    let is_even = problem.paging.is_none() && problem.batch == 1;
    if is_even { (1..=runs / 2).rev().map(|pairs| 2 * pairs).find(fills).unwrap_or(0) } else { 0 }
}

/// A pass over some of the keys, whose result is to be joined with another's.
#[derive(Clone, Copy)]
pub(super) struct Part {
    /// How many of its newest keys a query leaves out.
    pub lag: usize,
    /// Gets the maximum and the total of each softmax.
    pub reports: Place,
}

/// In a ragged step it takes the sequences that are too long for the decode kernel.
pub(super) fn plan(planner: &mut Planner<'_>, problem: &Problem, queries: Place) -> Result<()> {
    launch(planner, problem, Some(queries), None)
}

pub(super) fn plan_part(planner: &mut Planner<'_>, problem: &Problem, queries: Place, part: Part) -> Result<()> {
    launch(planner, problem, Some(queries), Some(part))
}

/// For a problem that passes [`can_prepare_queries`].
pub(super) fn plan_with_queries(planner: &mut Planner<'_>, problem: &Problem) -> Result<()> {
    let (queries, stride) = problem.projections[0];
    // A task reads its queries before it writes its outputs.
    if stride == problem.settings.heads * problem.head_size {
        planner.allow_in_place(Some(queries), Some(problem.y));
    }
    launch(planner, problem, None, None)
}

fn launch(planner: &mut Planner<'_>, problem: &Problem, prepared: Option<Place>, part: Option<Part>) -> Result<()> {
    let target = planner.target;
    let width = problem.settings.heads * problem.head_size;
    let (queries, query_stride) = prepared.map_or(problem.projections[0], |queries| (queries, width));
    let heads = blocks(problem.batch * problem.settings.heads, 1)?;
    let run_tokens = run_tokens(target, problem, problem.head_size);
    let runs = problem.paging.map_or(problem.tokens.div_ceil(run_tokens), |paging| paging.most_runs);
    let with_arguments = |call: Call| {
        problem
            .append_scoring(problem.append(call.traffic(problem.traffic())))
            .reads("queries", queries)
            .writes_vectors("y", problem.y)
            .reads("runs", problem.paging.and_then(|paging| paging.runs))
            .writes_vectors("reports", part.map(|part| part.reports))
    };
    let kernel = |source, name| {
        let chunk_tiles = if target.batch_invariant { CHUNK_TILES } else { 0 };
        let kernel = problem.with_softmax(problem.kernel(source, name)).with("CHUNK_TILES", chunk_tiles);
        match part {
            Some(Part { lag, .. }) => kernel.with("LAG", lag).with("REPORTS", true),
            None => kernel,
        }
    };
    if takes_wgmma(target, problem.head_size) {
        let kernel = kernel("attention/prefill_wgmma.cu", "attention_prefill_wgmma");
        let is_cramped = problem.head_size > if target.batch_invariant { 64 } else { 128 };
        // Neighbouring blocks take neighbouring heads, and can fetch the keys together if those share them.
        let pairs = !target.batch_invariant
            && problem.settings.group().is_multiple_of(2)
            && target.multiprocessors.is_multiple_of(2);
        let kernel = kernel.with("STAGES", if is_cramped { 2 } else { 3 }).with("CLUSTER", 1 + usize::from(pairs));
        let kernel = if prepared.is_none() { problem.with_head(kernel, true) } else { kernel };
        let blocks = blocks(heads * runs, 1)?.min(target.multiprocessors);
        let call = Call::new(kernel, [blocks, 1, 1], 384)
            .tensor_map("keys", problem.caches[0], cache_map(problem))
            .tensor_map("values", problem.caches[1], cache_map(problem));
        let call = with_arguments(call)
            .int("most_runs", runs)
            .int("paired_runs", paired_runs(problem, runs, blocks))
            .long("query_stride", query_stride);
        planner.launch(if prepared.is_none() { problem.append_constants(call) } else { call });
        return Ok(());
    }
    ensure!(runs <= 65535, "a step has {} tokens, which is more than 65535 runs of {run_tokens}", problem.tokens);
    let kernel = kernel("attention/prefill.cu", "attention_prefill").with("WARPS", run_tokens / 16);
    planner.launch(with_arguments(Call::new(kernel, [heads, runs, 1], 2 * run_tokens)));
    Ok(())
}

/// As `copy_rows` in the kernel takes it.
fn cache_map(problem: &Problem) -> TensorMap {
    let (kv_heads, rows) = (problem.settings.kv_heads, problem.cache_rows);
    let (width, count) = match problem.paging {
        Some(paging) if paging.layout == BlockLayout::TokenMajor => (kv_heads * problem.head_size, paging.blocks),
        _ => (problem.head_size, problem.cache_heads()),
    };
    let copied_rows = problem.paging.map_or(problem.tile_keys(), |_| problem.tile_keys().min(rows));
    TensorMap {
        swizzled: true,
        dims: [width, rows, count].map(|size| size as u64),
        strides: [width * 2, rows * width * 2].map(|stride| stride as u64),
        tile: [64, copied_rows as u32, 1],
    }
}
