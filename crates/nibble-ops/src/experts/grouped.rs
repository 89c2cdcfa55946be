//! The experts of several tokens: a grouped matmul for each projection (`kernels/experts/gemm*.cu`), between the launches
//! that sort the tokens and bring them together again.

use anyhow::{Result, ensure};

use super::pack::{PackedMlp, PackedProjection};
use super::router::Sorted;
use super::{Rows, Step};
use crate::linear::{Packed, UNIT_INPUTS};
use crate::{Call, Place, Planner, Target};

const WARPS: usize = 8;
/// The most rows of a group where memory is the limit.
const NARROW: usize = 32;
/// For what the driver takes from each block, or for the barriers of the Hopper kernel's ring.
const SPARE_SHARED: usize = 1024;

#[derive(Clone, Copy)]
struct Tile {
    wgmma: bool,
    rows: usize,
    warp_tiles: usize,
    /// On one multiprocessor.
    blocks: usize,
    stages: usize,
}

/// The most rows of a group. Narrow tiles stream weights best, and serve until an expert's tokens would often fill two.
fn group_rows(target: &Target, mlp: &PackedMlp, step: &Step) -> usize {
    let expected = step.tokens * step.router.slots() / step.router.experts();
    match target.warpgroup_mma && !mlp.up.matrix.layout.is_dense() {
        _ if step.tokens <= NARROW || expected <= NARROW / 2 => NARROW,
        true => 128,
        false => 64,
    }
}

impl Tile {
    fn choose(target: &Target, matrix: &Packed, rows: usize) -> Result<Self> {
        let with = |(warp_tiles, blocks): (usize, usize)| {
            let room = (target.shared_per_multiprocessor / blocks).min(target.shared_per_block) - SPARE_SHARED;
            let stage = rows * UNIT_INPUTS * 2 + WARPS * warp_tiles * matrix.layout.unit_bytes();
            Self { wgmma: rows == 128, rows, warp_tiles, blocks, stages: (room / stage).min(4) }
        };
        // Where memory is the limit, blocks that share a multiprocessor fill each other's waits. Where it is not, two
        // tiles a warp halve the traffic for x.
        let better: &[_] = if rows == NARROW { &[(1, 3), (1, 2)] } else { &[(2, 1)] };
        let tile = better.iter().copied().map(with).find(|tile| tile.stages >= 3).unwrap_or(with((1, 1)));
        ensure!(tile.stages >= 2, "the GPU has too little shared memory");
        Ok(tile)
    }

    fn tiles(self) -> usize {
        WARPS * self.warp_tiles
    }
}

pub(super) fn plan(planner: &mut Planner<'_>, mlp: &PackedMlp, step: &Step) -> Result<()> {
    let target = planner.target;
    let rows = group_rows(target, mlp, step);
    let sorted = Sorted::plan(planner, step, rows)?;
    let inner = sorted.pairs.scratch(planner, step.dtype, step.inner)?;
    let outputs = sorted.pairs.scratch(planner, step.dtype, step.hidden)?;
    let mut project = |projection: &PackedProjection, sources: Option<Place>, x: Rows, y: Rows| {
        let matrix = &projection.matrix;
        let tile = Tile::choose(target, matrix, rows)?;
        let kernel = |source, name| {
            let kernel = projection.kernel(source, name);
            kernel.with("TOKENS", tile.rows).with("WARP_TILES", tile.warp_tiles).with("STAGES", tile.stages)
        };
        let append_work = |call: Call| {
            let activations = step.dtype.bytes(sorted.pairs.count * (matrix.k + y.1));
            call.traffic(step.router.reached(step.tokens) * matrix.bytes() + activations).nested("work", |call| {
                projection
                    .append(call)
                    .reads_vectors("groups", sorted.groups)
                    .reads("sources", sources)
                    .reads_vectors("x", x.0)
                    .writes_vectors("y", y.0)
                    .long("x_stride", x.1)
                    .int("most_groups", sorted.most_groups)
            })
        };
        let pieces = sorted.most_groups * matrix.tiles().div_ceil(tile.tiles());
        let call = if tile.wgmma {
            let kernel = kernel("experts/gemm_wgmma.cu", "experts_gemm_wgmma");
            let all = Packed { rows: projection.experts * matrix.rows, ..*matrix };
            let call = Call::new(kernel, [target.multiprocessors, 1, 1], WARPS * 32 + rows)
                .shared_at_least(target.shared_per_multiprocessor / 2)
                .tensor_map("weights", matrix.place(), all.unit_map(1, tile.tiles()));
            // Weights that are requested ahead of x hold it up, which costs nothing before the wait.
            append_work(call).int("early_stages", if sources.is_some() { 2 } else { tile.stages })
        } else {
            let kernel = kernel("experts/gemm.cu", "experts_gemm").with("BLOCKS", tile.blocks);
            append_work(Call::new(kernel, [pieces, 1, 1], WARPS * 32))
        };
        planner.launch(match sources {
            Some(_) => Call { releases_after_wait: true, ..call },
            None => Call { early_reads: vec![sorted.groups.buffer], ..call },
        });
        anyhow::Ok(())
    };
    project(&mlp.up, Some(sorted.sources), step.x, inner)?;
    project(&mlp.down, None, inner, outputs)?;
    planner.launch(sorted.pairs.combine(step, outputs));
    Ok(())
}
