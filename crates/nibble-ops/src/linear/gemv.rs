//! The few-token kernel, `kernels/linear/gemv.cu`: how its shared memory is divided, and its launch.

use super::layout::{MOST_SLICES, Packed, UNIT_INPUTS};
use super::{Gain, Product};
use crate::knob::knob;
use crate::{Call, Target};

const MOST_TOKENS: usize = 8;
const WARPS: usize = 2 * MOST_SLICES;
/// A lane keeps its share of the gain in registers.
const MOST_NORM_INPUTS: usize = 8192;
/// Barriers and sums of squares.
const FIXED_BYTES: usize = 768;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gemv {
    /// Stages in a warp's ring.
    depth: usize,
    /// Tiles whose sums are held at once.
    batch: usize,
    /// Units of each slice of x that are held at once; `None` for all.
    window: Option<usize>,
}

fn stage_units(weights: &Packed) -> usize {
    if weights.layout.bits == 4 { 2 } else { 1 }
}

/// The token count that a kernel is compiled for.
fn token_class(tokens: usize) -> usize {
    if tokens == 1 { 1 } else { tokens.next_power_of_two().max(4) }
}

impl Gemv {
    /// `None` if there are too many tokens.
    pub fn choose(target: &Target, weights: &Packed, tokens: usize) -> Option<Self> {
        if tokens > knob("GEMV_TOKENS", MOST_TOKENS) {
            return None;
        }
        let slice = weights.units().div_ceil(MOST_SLICES);
        let block_tiles = weights.tiles().div_ceil(target.multiprocessors).next_multiple_of(2);
        // Each pair of outputs in a batch needs a thread of its own.
        let most_batch = block_tiles.min(WARPS * 32 / 8 / token_class(tokens));
        let (stage, sums) = (WARPS * stage_units(weights) * weights.layout.unit_bytes(), MOST_SLICES * tokens * 64);
        let fit = |window: Option<usize>, depth: usize, least_batch: usize| {
            let row = MOST_SLICES * window.unwrap_or(slice) * UNIT_INPUTS * 2 + 16;
            let x = tokens * row * if window.is_some() { 2 } else { 1 };
            let left = target.half_shared().checked_sub(FIXED_BYTES + x + depth * stage)?;
            let batch = most_batch.min(left / sums / 2 * 2);
            (batch >= least_batch).then_some(Self { depth, batch, window })
        };
        // Every batch reads x again through the windows, so there large batches come before deep rings.
        let depths = || (1..=knob("DEPTH", 2)).rev();
        let windows = || [8, 4, 2, 1].into_iter().filter(|&window| window < slice);
        let windowed =
            |least_batch| windows().find_map(|window| depths().find_map(|depth| fit(Some(window), depth, least_batch)));
        depths().find_map(|depth| fit(None, depth, 2)).or_else(|| windowed(most_batch.min(6))).or_else(|| windowed(2))
    }

    /// Whether the kernel can apply a norm to x itself.
    pub fn can_normalize(self, weights: &Packed) -> bool {
        self.window.is_none() && weights.k <= MOST_NORM_INPUTS && weights.k.is_multiple_of(8)
    }

    /// `upcoming` are the weights to start bringing into L2.
    pub fn call(self, target: &Target, product: &Product, gain: Option<Gain>, upcoming: Option<&Packed>) -> Call {
        let (weights, blocks) = (&product.weights, target.multiprocessors);
        let kernel = product
            .kernel("linear/gemv.cu", if target.prefetch { "gemv_splitk_pf" } else { "gemv_splitk" })
            .with("PREFETCH", u8::from(target.prefetch))
            .with("DEPTH", if target.prefetch { self.depth } else { 1 })
            .with("STAGE_UNITS", stage_units(weights))
            .with("TOKENS", token_class(product.tokens))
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
            .int(knob(&format!("A{}_{}", weights.rows, weights.k), knob("AHEAD_KB", 0)) * 1024)
            .int(self.batch)
            .int(self.window.unwrap_or(weights.units().div_ceil(MOST_SLICES)))
            .int(weights.k)
            .float(1.0 / weights.k as f32)
            .float(gain.map_or(0.0, |gain| gain.epsilon))
    }
}
