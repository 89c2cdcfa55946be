//! The few-token kernel, `kernels/linear/gemv.cu`: how its shared memory is divided, and its launch.

use super::layout::{MOST_SLICES, Packed, UNIT_INPUTS};
use super::{Gain, Product};
use crate::{Call, Target};

const MOST_TOKENS: usize = 8;
const WARPS: usize = 2 * MOST_SLICES;
/// A lane keeps its share of the gain in registers.
const MOST_NORM_INPUTS: usize = 8192;
/// How much of the next launch's weights each block asks for in L2, where launches do not overlap.
const UPCOMING_BYTES: usize = 48 << 10;
/// Barriers and sums of squares.
const FIXED_BYTES: usize = 896;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gemv {
    /// Stages in a warp's ring.
    depth: usize,
    stage_units: usize,
    /// Tiles whose sums are held at once.
    batch: usize,
    /// Units of each slice of x that are held at once; `None` for all.
    window: Option<usize>,
}

/// The token count that a kernel is compiled for.
fn token_class(tokens: usize) -> usize {
    if tokens == 1 { 1 } else { tokens.next_power_of_two().max(4) }
}

impl Gemv {
    /// `None` if there are too many tokens.
    pub fn choose(target: &Target, weights: &Packed, tokens: usize) -> Option<Self> {
        if tokens > MOST_TOKENS {
            return None;
        }
        let slice = weights.units().div_ceil(MOST_SLICES);
        let block_tiles = weights.tiles().div_ceil(target.multiprocessors).next_multiple_of(2);
        // Each pair of outputs in a batch needs a thread of its own.
        let most_batch = block_tiles.min(WARPS * 32 / 8 / token_class(tokens));
        let fit = |window: Option<usize>, (depth, stage_units): (usize, usize), least_batch: usize| {
            let row = MOST_SLICES * window.unwrap_or(slice) * UNIT_INPUTS * 2 + 16;
            let x = tokens * row * if window.is_some() { 2 } else { 1 };
            let rings = WARPS * depth * stage_units * weights.layout.unit_bytes();
            let left = target.half_shared().checked_sub(FIXED_BYTES + x + rings)?;
            let batch = most_batch.min(left / (MOST_SLICES * tokens * 64) / 2 * 2);
            (batch >= least_batch).then_some(Self { depth, stage_units, batch, window })
        };
        let whole = |rings: &[_]| rings.iter().find_map(|&ring| fit(None, ring, 2));
        let windowed = |windows: &[usize], rings: &[_], least_batch| {
            let windows = windows.iter().filter(|&&window| window < slice);
            rings.iter().find_map(|&ring| windows.clone().find_map(|&window| fit(Some(window), ring, least_batch)))
        };
        // Rings as (depth, stage units), the best first. Every batch reads x through the windows again, so large batches
        // come before deep rings there.
        let rings = &[(2, 2), (3, 1), (2, 1)];
        whole(rings)
            .or_else(|| windowed(&[8, 4, 2], rings, most_batch.min(6)))
            .or_else(|| windowed(&[1], rings, most_batch.min(6)))
            .or_else(|| whole(&[(1, 1)]))
            .or_else(|| windowed(&[2, 1], &[(1, 1)], 2))
    }

    /// Whether the kernel can apply a norm to x itself.
    pub fn can_normalize(self, weights: &Packed) -> bool {
        self.window.is_none() && weights.k <= MOST_NORM_INPUTS && weights.k.is_multiple_of(8)
    }

    /// When to fill the rings' last slots, in nanoseconds: shortly before the previous product can have ended. It pays
    /// only where one token streams weights that fill the rings.
    fn late_fill(self, target: &Target, product: &Product, previous: Option<&Packed>) -> Option<usize> {
        const EARLIEST: usize = 2500;
        const LEAD: usize = 700;
        let rings =
            target.multiprocessors * WARPS * self.depth * self.stage_units * product.weights.layout.unit_bytes();
        let pays =
            target.overlaps() && product.tokens == 1 && self.depth > 1 && product.weights.bytes() * 10 >= rings * 9;
        let previous_time = previous.map_or(0, Packed::bytes).checked_div(target.memory_bytes_per_ns).unwrap_or(0);
        pays.then_some(previous_time.saturating_sub(LEAD).max(EARLIEST))
    }

    /// `neighbours` are the weights of the step's previous product and of its next.
    pub fn call(
        self,
        target: &Target,
        product: &Product,
        gain: Option<Gain>,
        neighbours: [Option<&Packed>; 2],
    ) -> Call {
        let (weights, blocks, [previous, upcoming]) = (&product.weights, target.multiprocessors, neighbours);
        let late = self.late_fill(target, product, previous);
        let kernel = product
            .kernel("linear/gemv.cu", if target.prefetch { "gemv_splitk_pf" } else { "gemv_splitk" })
            .with("PREFETCH", u8::from(target.prefetch))
            .with("DEPTH", if target.prefetch { self.depth } else { 1 })
            .with("STAGE_UNITS", self.stage_units)
            .with("TOKENS", token_class(product.tokens))
            .with("LATE_FILL", u8::from(late.is_some()))
            .with("WINDOWS", u8::from(self.window.is_some()))
            .with("NORM", u8::from(gain.is_some()));
        let call = Call::new(kernel, [blocks, 1, 1], WARPS * 32)
            .shared(target.half_shared())
            .traffic(product.traffic())
            .reads_vectors(product.x)
            .long(product.x_stride)
            .reads(gain.map(|gain| gain.place));
        let append_matrix = |call: Call, matrix: Option<&Packed>| {
            let (tiles, tile_bytes) = matrix.map_or((0, 0), |matrix| (matrix.tiles(), matrix.tile_bytes()));
            call.reads(matrix.map(Packed::place)).int(tile_bytes).int(tiles / blocks).int(tiles % blocks).int(0)
        };
        [Some(weights), upcoming]
            .into_iter()
            .fold(product.append_output(call), append_matrix)
            .int(UPCOMING_BYTES)
            .int(late.unwrap_or(0))
            .int(self.batch)
            .int(self.window.unwrap_or(weights.units().div_ceil(MOST_SLICES)))
            .int(weights.k)
            .float(1.0 / weights.k as f32)
            .float(gain.map_or(0.0, |gain| gain.epsilon))
    }
}
