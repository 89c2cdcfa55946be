//! The many-token kernels, `kernels/attention/prefill*.cu`.

use anyhow::{Result, ensure};
use nibble_device::TensorMap;
use nibble_graph::nodes::BlockLayout;

use super::CHUNK_TILES;
use super::problem::Problem;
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
    plan_part(planner, problem, queries, None)
}

pub(super) fn plan_part(
    planner: &mut Planner<'_>,
    problem: &Problem,
    queries: Place,
    part: Option<Part>,
) -> Result<()> {
    let target = planner.target;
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
        let call = Call::new(kernel, [blocks(heads * runs, 1)?.min(target.multiprocessors), 1, 1], 384)
            .tensor_map("keys", problem.caches[0], cache_map(problem))
            .tensor_map("values", problem.caches[1], cache_map(problem));
        planner.launch(with_arguments(call).int("most_runs", runs));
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
        dims: [width, rows, count].map(|size| size as u64).into(),
        strides: [width * 2, rows * width * 2].map(|stride| stride as u64).into(),
        tile: vec![64, copied_rows as u32, 1],
    }
}
