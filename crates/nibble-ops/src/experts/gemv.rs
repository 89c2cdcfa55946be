//! The experts of a single token, in two launches of `kernels/experts/gemv.cu`.

use anyhow::Result;

use super::Step;
use super::pack::{PackedMlp, PackedProjection};
use super::phase::phase;
use crate::linear::{MOST_SLICES, Packed, UNIT_INPUTS};
use crate::{Call, Place, Planner, Target};

pub(super) const WARPS: usize = 16;
/// A warp's ring as (depth, stage units), the best first.
pub(super) const RINGS: [(usize, usize); 4] = [(2, 2), (3, 1), (2, 1), (1, 1)];
/// Each pair of a job's outputs needs a thread of its own.
const MOST_JOBS: usize = WARPS * 32 / 8;
/// Room for the kernel's barriers, its table of jobs and the shares. A launch asks for half an SM's shared memory anyway.
const TABLE_BYTES: usize = 2048;

pub(super) struct Gemv {
    up: Shape,
    down: Shape,
}

/// How one launch deals out its work and its shared memory.
#[derive(Clone, Copy)]
struct Shape {
    block_jobs: usize,
    slices: usize,
    /// Stages in a warp's ring.
    depth: usize,
    stage_units: usize,
}

impl Shape {
    /// For the `down` projection a block keeps a row of x for each slot, and takes its jobs in multiples of as many. `None`
    /// if x leaves no room for rings.
    fn choose(target: &Target, matrix: &Packed, slots: usize, down: bool) -> Option<Self> {
        let x_rows = if down { slots } else { 1 };
        let wanted = (slots * matrix.tiles()).div_ceil(target.multiprocessors).next_multiple_of(x_rows).min(MOST_JOBS);
        // In half units: a warp's turns, each of its slice and of about half a unit for its start and its end.
        let time = |&slices: &usize| (wanted * slices).div_ceil(WARPS) * (2 * matrix.units().div_ceil(slices) + 1);
        let slices = match (target.batch_invariant, down) {
            (true, _) => 1,
            // As in the one-kernel step.
            (false, false) => MOST_SLICES,
            (false, true) => (0..=MOST_SLICES.min(matrix.units()).ilog2()).map(|bits| 1 << bits).min_by_key(time)?,
        };
        let x_bytes = x_rows * matrix.units() * UNIT_INPUTS * 2;
        RINGS.into_iter().find_map(|(depth, stage_units)| {
            let rings = WARPS * depth * stage_units * matrix.layout.unit_bytes();
            let left = target.half_shared().checked_sub(TABLE_BYTES + rings + x_bytes)?;
            let block_jobs = wanted.min(left / (slices * 64)) / x_rows * x_rows;
            (block_jobs > 0).then_some(Self { block_jobs, slices, depth, stage_units })
        })
    }
}

impl Gemv {
    /// `None` if the step has more than one token, or its experts are too wide.
    pub fn choose(target: &Target, mlp: &PackedMlp, step: &Step) -> Option<Self> {
        let slots = (step.tokens == 1).then_some(step.router.slots())?;
        let up = Shape::choose(target, &mlp.up.matrix, slots, false)?;
        Some(Self { up, down: Shape::choose(target, &mlp.down.matrix, slots, true)? })
    }

    pub fn plan(self, planner: &mut Planner<'_>, mlp: &PackedMlp, step: &Step) -> Result<()> {
        let (target, router) = (planner.target, &step.router);
        let inner = planner.scratch(step.dtype, &[router.slots(), step.inner]).address()?;
        let call = |projection: &PackedProjection, shape: Shape, down: bool, x: Place, y: Place| {
            let name =
                format!("experts_{}{}", if down { "down" } else { "up" }, if target.prefetch { "_pf" } else { "" });
            let kernel = router
                .define(projection.kernel("experts/gemv.cu", &name))
                .with("DOWN", u8::from(down))
                .with("PREFETCH", u8::from(target.prefetch))
                .with("SHARES_SM", u8::from(target.shares_multiprocessors()))
                .with("DEPTH", if target.prefetch { shape.depth } else { 1 })
                .with("STAGE_UNITS", shape.stage_units);
            let matrix = &projection.matrix;
            let jobs = router.slots() * matrix.tiles();
            let blocks = jobs.div_ceil(shape.block_jobs).max(target.multiprocessors);
            // No multiprocessor may get two blocks of one launch. The router's idle blocks leave some empty, so a block of
            // the up projection is too large to share one with its like; and none is idle, to leave none empty in turn.
            let (block_jobs, longer_ranges, shared_bytes) = match down {
                true => (shape.block_jobs, 0, target.half_shared()),
                false => (jobs / blocks, jobs % blocks, target.half_shared().max(target.shared_per_multiprocessor / 2)),
            };
            let prefetches = !down && router.has_shared() && target.overlaps();
            let call = Call::new(kernel, [blocks, 1, 1], WARPS * 32)
                .shared_at_least(shared_bytes)
                .traffic(router.slots() * matrix.bytes());
            projection
                .append(router.append(call))
                .reads_vectors("x", x)
                .writes_vectors("y", y)
                .reads_vectors("residual", step.residual.filter(|_| down).map(|rows| rows.0))
                .int("block_jobs", block_jobs)
                .int("longer_ranges", longer_ranges)
                .int("slice_bits", shape.slices.ilog2() as usize)
                .int("early_bytes", if prefetches { matrix.bytes() / blocks } else { 0 })
        };
        planner.launch(Call { releases_after_wait: true, ..call(&mlp.up, self.up, false, step.x.0, inner) });
        planner.launch(Call { early_reads: router.buffers(), ..call(&mlp.down, self.down, true, inner, step.y) });
        planner.offer(|_| phase(target, mlp, step, inner, [self.up.slices, self.down.slices]));
        Ok(())
    }
}
