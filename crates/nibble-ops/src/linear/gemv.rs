//! The few-token kernel, `kernels/linear/gemv.cu`: how its shared memory is divided, and its launch.

use super::layout::{MOST_SLICES, Packed, UNIT_INPUTS};
use super::{Gain, Product};
use crate::knob::knob;
use crate::{Call, Target};

const MOST_TOKENS: usize = 16;
/// A lane keeps its share of the gain in registers.
const MOST_NORM_INPUTS: usize = 8192;
const MOST_DEPTH: usize = 6;
/// Barriers and sums of squares.
const FIXED_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gemv {
    /// Stages in a warp's ring.
    depth: usize,
    /// Units of x that a warp holds at once.
    window: usize,
    /// Tiles whose sums are held at once.
    batch: usize,
    pub can_normalize: bool,
}

fn stage_units(weights: &Packed) -> usize {
    if weights.layout.bits == 4 { 2 } else { 1 }
}

impl Gemv {
    /// `None` if the tokens do not fit beside a ring of two stages.
    pub fn choose(target: &Target, weights: &Packed, tokens: usize, normalize: bool) -> Option<Self> {
        if tokens > knob("GEMV_TOKENS", MOST_TOKENS) {
            return None;
        }
        let slice = weights.units().div_ceil(MOST_SLICES);
        let block_tiles = weights.tiles().div_ceil(target.multiprocessors);
        let fit = |window: usize, batch: usize, can_normalize: bool| {
            let x = tokens * (MOST_SLICES * window * UNIT_INPUTS * 2 + 16);
            let sums = batch * MOST_SLICES * tokens * 64;
            let left = target.half_shared().checked_sub(FIXED_BYTES + x + sums)?;
            let depth = left / (MOST_SLICES * stage_units(weights) * weights.layout.unit_bytes());
            (depth >= 2).then_some(Self { depth: depth.min(knob("DEPTH", MOST_DEPTH)), window, batch, can_normalize })
        };
        let normalizable = weights.k <= MOST_NORM_INPUTS && weights.k.is_multiple_of(8);
        let whole = fit(slice, block_tiles.min((16 / tokens).max(2)), normalizable);
        let windowed = fit((knob("WINDOW", 16) / tokens.next_power_of_two()).clamp(1, slice), block_tiles, false);
        match (whole, windowed) {
            (Some(whole), Some(windowed)) if !normalize && whole.depth < windowed.depth.min(3) => Some(windowed),
            _ => whole.or(windowed),
        }
    }

    /// `upcoming` are the weights to start bringing into L2.
    pub fn call(self, target: &Target, product: &Product, gain: Option<Gain>, upcoming: Option<&Packed>) -> Call {
        let weights = &product.weights;
        let kernel = product
            .kernel("linear/gemv.cu", if target.prefetch { "gemv_splitk_pf" } else { "gemv_splitk" })
            .with("PREFETCH", u8::from(target.prefetch))
            .with("DEPTH", if target.prefetch { self.depth } else { 1 })
            .with("STAGE_UNITS", stage_units(weights))
            .with("TOKENS", if product.tokens == 1 { 1 } else { product.tokens.next_power_of_two().max(4) })
            .with("LINE_PREFETCH", knob("LINE", 0))
            .with("NORM", u8::from(gain.is_some()));
        let call = Call::new(kernel, [target.multiprocessors, 1, 1], MOST_SLICES * 32)
            .shared(target.half_shared())
            .traffic(product.traffic())
            .reads_vectors(product.x)
            .long(product.x_stride)
            .reads(weights.place())
            .reads(gain.map(|gain| gain.place));
        product
            .append_output(call)
            .reads(upcoming.map(Packed::place))
            .int(upcoming.map_or(0, Packed::tiles))
            .int(upcoming.map_or(0, Packed::tile_bytes))
            .int(knob("SKIP_KB", 0) * 1024)
            .int(knob("AHEAD_KB", 0) * 1024)
            .int(weights.k)
            .int(weights.tiles())
            .int(self.window)
            .int(self.batch)
            .float(1.0 / weights.k as f32)
            .float(gain.map_or(0.0, |gain| gain.epsilon))
    }
}
