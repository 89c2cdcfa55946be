//! A product as a phase of the one-kernel step: a `ProductRecord` of `kernels/persistent/record.cuh`.

use super::layout::MOST_SLICES;
use super::{Gain, Product};
use crate::persistent::{Kind, MOST_TOKENS, Phase, Rows};
use crate::{Arg, Call, Target};

/// A norm and a narrow matrix need a warp's whole slice of x at once. Longer slices would leave too few registers, or too
/// few slots in the ring.
fn most_whole_units(bits: usize, tokens: usize) -> usize {
    match (bits, tokens) {
        (8, _) => 4,
        (_, 5..) => 5,
        _ => 6,
    }
}

/// Which blocks take a product's tiles.
#[derive(Clone, Copy)]
struct Dealing {
    first_block: usize,
    downwards: bool,
    blocks: usize,
}

impl Product {
    /// `None` where the kernel has no such form. Dense weights are left to the chain, which reads them as fast.
    ///
    /// A `narrow` product goes to the blocks after the first `blocks`.
    pub(super) fn phase(
        &self,
        target: &Target,
        gain: Option<Gain>,
        narrow: Option<&Product>,
        blocks: usize,
        replaces: usize,
    ) -> Option<Phase> {
        let weights = &self.weights;
        let widest = weights.units().div_ceil(MOST_SLICES);
        let is_whole = gain.is_some() || narrow.is_some();
        let is_served = self.tokens <= MOST_TOKENS
            && !weights.layout.is_dense()
            && weights.k.is_multiple_of(8)
            && weights.units() <= u16::MAX.into()
            && self.width.is_multiple_of(2)
            && self.x_stride * MOST_TOKENS < i32::MAX as usize
            && (!is_whole || widest <= most_whole_units(weights.layout.bits, self.tokens));
        if !is_served {
            return None;
        }
        // The mixers' work starts with the first blocks, so those get the shorter shares. Gates even that out again.
        let downwards = self.gate.is_none();
        let dealing = Dealing { first_block: if downwards { blocks - 1 } else { 0 }, downwards, blocks };
        let others = Dealing { first_block: blocks, downwards: false, blocks: target.multiprocessors - blocks };
        let rows = |product: &Product| Rows { place: product.y, width: product.width };
        Some(Phase {
            replaces,
            kind: Kind::Product { widest, is_whole, gate: self.gate.map(|_| self.gate_name()) },
            record: self.record(gain, dealing),
            tokens: self.tokens,
            input: Rows { place: self.x, width: weights.k },
            residual: self.residual.map(|(place, _)| place.buffer),
            result: rows(self),
            narrow: narrow.map(|narrow| {
                (Product { x: self.x, x_stride: self.x_stride, ..*narrow }.record(gain, others), rows(narrow))
            }),
        })
    }

    /// The run fills in `then` and `copy`.
    fn record(&self, gain: Option<Gain>, Dealing { first_block, downwards, blocks }: Dealing) -> Call {
        let weights = &self.weights;
        Phase::record(weights.layout.kernel("", ""))
            .reads_vectors("x", self.x)
            .reads_vectors("gain", gain.map(|gain| gain.place))
            .int("x_stride", self.x_stride)
            .int("k", weights.k)
            .int("first_block", first_block)
            .arg("direction", Arg::I32(if downwards { -1 } else { 1 }))
            .int("blocks", blocks)
            .int("block_tiles", weights.tiles() / blocks)
            .int("longer_blocks", weights.tiles() % blocks)
            .float("inverse_k", 1.0 / weights.k as f32)
            .float("epsilon", gain.map_or(0.0, |gain| gain.epsilon))
            .int("form", if weights.layout.is_dense() { 2 } else { self.gate.is_some().into() })
            .int("then", 0)
            .reads("weights", weights.place())
            .reads("bias", self.bias)
            .reads_vectors("residual", self.residual.map(|(place, _)| place))
            .writes_vectors("y", self.y)
            .writes_vectors("copy", None)
            .long("residual_stride", self.residual.map_or(0, |(_, stride)| stride / 2))
            .int("width", self.width)
            .array("unused", [0; 3], Call::int)
    }
}
