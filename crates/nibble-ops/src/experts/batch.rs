//! The experts of a few tokens, in two launches of `kernels/experts/batch.cu` and the one that mixes their outputs.

use anyhow::Result;
use nibble_graph::DataType;

use super::gemv::{RINGS, WARPS};
use super::pack::{PackedMlp, PackedProjection};
use super::router::{Pairs, route};
use super::{Rows, Step};
use crate::linear::{Packed, UNIT_INPUTS};
use crate::norm::Gain;
use crate::{Call, Place, Planner, Target};

/// A token is a bit of a word in `kernels/experts/roster.cuh`.
const MOST_TOKENS: usize = 32;

pub(super) struct Batch {
    up: Shape,
    down: Shape,
}

/// How one launch divides its shared memory.
#[derive(Clone, Copy)]
struct Shape {
    shared_bytes: usize,
    /// Stages in a warp's ring.
    depth: usize,
    stage_units: usize,
    x_bytes: usize,
}

impl Shape {
    /// `None` if the rings leave too little room for x. The grouped product is then the faster.
    fn choose(target: &Target, matrix: &Packed, step: &Step, down: bool) -> Option<Self> {
        // As in gemv.rs, a block of the up projection is too large to share a multiprocessor with its like.
        let shared_bytes = match (target.shares_multiprocessors(), down) {
            (true, true) => target.half_shared(),
            (true, false) => target.shared_per_multiprocessor / 2,
            (false, _) => target.shared_per_block,
        };
        let roster_bytes = 1536 + 8 * (step.router.experts().next_multiple_of(32) + 32);
        let row_bytes = |units: usize| units * UNIT_INPUTS * 2 + 16;
        let shape = RINGS.into_iter().find_map(|(depth, stage_units)| {
            let rings = WARPS * depth * stage_units * matrix.layout.unit_bytes();
            let x_bytes = shared_bytes.checked_sub(rings + roster_bytes)?;
            let fits = x_bytes >= step.tokens * row_bytes(stage_units);
            fits.then_some(Self { shared_bytes, depth, stage_units, x_bytes })
        })?;
        // A block meets the rows of two experts or so, and some experts get more than the mean.
        let usual_rows = (3 * step.tokens * step.router.slots()).div_ceil(step.router.reached(step.tokens));
        (shape.x_bytes >= usual_rows * row_bytes(matrix.units())).then_some(shape)
    }
}

impl Batch {
    /// `None` if the step has too many tokens for its experts.
    pub fn choose(target: &Target, mlp: &PackedMlp, step: &Step) -> Option<Self> {
        let shape = |matrix, down| Shape::choose(target, matrix, step, down).filter(|_| step.tokens <= MOST_TOKENS);
        Some(Self { up: shape(&mlp.up.matrix, false)?, down: shape(&mlp.down.matrix, true)? })
    }

    /// `norm` is one to apply to the result, and where that goes.
    pub fn plan(
        self,
        planner: &mut Planner<'_>,
        mlp: &PackedMlp,
        step: &Step,
        norm: Option<(Gain, Place)>,
    ) -> Result<()> {
        let (target, router) = (planner.target, &step.router);
        let pairs = Pairs::new(planner, step)?;
        let inner = pairs.scratch(planner, step.dtype, step.inner)?;
        let outputs = pairs.scratch(planner, step.dtype, step.hidden)?;
        // Up to a token for each warp, every block chooses the experts for itself.
        let chosen =
            (step.tokens > WARPS).then(|| planner.scratch(DataType::I32, &[pairs.count]).address()).transpose()?;
        if let Some(chosen) = chosen {
            planner.launch(Call { releases_after_wait: true, ..route(step, chosen, pairs.shares, true, None) });
        }
        let call = |projection: &PackedProjection, shape: Shape, down: bool, x: Rows, y: Rows| {
            let name = if down { "experts_batch_down" } else { "experts_batch_up" };
            let kernel = router
                .define(projection.kernel("experts/batch.cu", name))
                .with("DOWN", u8::from(down))
                .with("TOKENS", if step.tokens <= 8 { 8 } else { MOST_TOKENS })
                .with("SHARES_SM", u8::from(target.shares_multiprocessors()))
                .with("DEPTH", shape.depth)
                .with("STAGE_UNITS", shape.stage_units);
            let matrix = &projection.matrix;
            let activations = step.dtype.bytes(pairs.count * (matrix.k + y.1));
            let call = Call::new(kernel, [target.multiprocessors, 1, 1], WARPS * 32)
                .shared_at_least(shape.shared_bytes)
                .traffic(router.reached(step.tokens) * matrix.bytes() + activations);
            let [rows, shares] = [pairs.rows, pairs.shares].map(|place| (!down).then_some(place));
            projection
                .append(router.append(call))
                .nested("pairs", |call| call.reads("experts", chosen).writes("rows", rows).writes("shares", shares))
                .reads_vectors("x", x.0)
                .writes_vectors("y", y.0)
                .long("x_stride", x.1)
                .long("inverse_tiles", (1usize << 48).div_ceil(matrix.tiles()))
                .int("tokens", step.tokens)
                .int("x_room", shape.x_bytes / 16)
        };
        planner.launch(Call { releases_after_wait: true, ..call(&mlp.up, self.up, false, step.x, inner) });
        let down = call(&mlp.down, self.down, true, inner, outputs);
        let early_reads = chosen.map_or_else(|| router.buffers(), |chosen| vec![chosen.buffer]);
        planner.launch(Call { early_reads, releases_after_wait: true, ..down });
        planner.launch(match norm {
            Some((gain, normalized)) => pairs.combine_and_normalize(step, outputs, gain, normalized),
            None => pairs.combine(step, outputs),
        });
        Ok(())
    }
}
