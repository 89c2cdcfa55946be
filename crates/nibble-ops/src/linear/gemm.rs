//! The many-token kernels, `kernels/linear/gemm*.cu`: the static rule for their tiles, and their launches.

use anyhow::{Context, Result};
use nibble_device::TensorMap;
use nibble_graph::DataType;

use super::Product;
use super::layout::{MOST_SLICES, Packed, TILE_ROWS, UNIT_INPUTS};
use crate::{Arg, Call, Planner, Target};

/// Sums that wait for the reducing launch stay in L2 up to about this size.
const MOST_PARTIAL_BYTES: usize = 32 << 20;
/// A deeper ring only lengthens the queues to memory.
const MOST_UNITS: usize = 5;
/// Leaves room for a small kernel's block on the same multiprocessor.
const SPARE_SHARED: usize = 4096;

/// The number of slices that K is cut into, and with it the bits. Fusing projections changes none of the arguments.
/// With many tokens, or a wide matrix, there is enough work without splitting K, and accumulators are scarce.
pub(super) fn slices(target: &Target, weights: &Packed, tokens: usize, wide: bool) -> usize {
    let most = match tokens {
        _ if target.batch_invariant || weights.layout.is_dense() => MOST_SLICES,
        ..=8 => MOST_SLICES,
        _ if wide => 1,
        9..=128 => 4,
        129..=256 => 2,
        _ => 1,
    };
    most.min(weights.units())
}

/// The stages that one unit of K is cut into.
fn unit_stages(target: &Target, weights: &Packed) -> usize {
    if target.warpgroup_mma && weights.layout.is_dense() { 2 } else { 1 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gemm {
    /// In a block's output tile.
    tokens: usize,
    warps: usize,
    warp_tiles: usize,
    slices: usize,
    /// Blocks that share the slices of one output tile.
    splits: usize,
}

impl Gemm {
    /// The shape with the least estimated time.
    pub fn choose(target: &Target, weights: &Packed, tokens: usize, slices: usize) -> Result<Self> {
        let shapes: &[_] = if target.warpgroup_mma { &[(8, 1), (12, 1), (8, 2)] } else { &[(8, 1), (8, 2)] };
        let token_tiles: &[usize] = match tokens {
            ..=16 => &[16],
            17..=32 => &[32],
            33..=64 => &[64],
            _ if target.warpgroup_mma && weights.layout.is_dense() => &[176, 128, 96, 64],
            _ if target.warpgroup_mma => &[128, 96, 64],
            _ => &[128, 64],
        };
        let mut candidates = Vec::new();
        for &tile_tokens in token_tiles {
            for &(warps, warp_tiles) in shapes {
                for splits in [1, 2, 4, 8].map(|splits| slices.min(splits)) {
                    candidates.push(Self { tokens: tile_tokens, warps, warp_tiles, slices, splits });
                }
            }
        }
        let feasible = candidates.into_iter().filter(|gemm| gemm.fits(target, weights, tokens));
        feasible.min_by_key(|gemm| gemm.cycles(target, weights, tokens)).context("the GPU has too little shared memory")
    }

    fn tiles(self) -> usize {
        self.warps * self.warp_tiles
    }

    fn accumulators(self) -> usize {
        self.warp_tiles * self.tokens / 2 * if self.slices > 1 && self.splits == 1 { 2 } else { 1 }
    }

    /// The bytes of x and of the weights for one unit of K.
    fn unit_bytes(self, weights: &Packed) -> usize {
        self.tokens * UNIT_INPUTS * 2 + self.tiles() * weights.layout.unit_bytes()
    }

    fn stage_bytes(self, target: &Target, weights: &Packed) -> usize {
        self.unit_bytes(weights) / unit_stages(target, weights)
    }

    fn stages(self, target: &Target, weights: &Packed) -> usize {
        let spare = if target.warpgroup_mma { SPARE_SHARED } else { 0 };
        ((target.shared_per_block - spare) / self.stage_bytes(target, weights))
            .min(MOST_UNITS * unit_stages(target, weights))
    }

    /// Blocks that fetch x together. That pays once L2 is the limit and launches are long.
    fn cluster(self, target: &Target, weights: &Packed, tokens: usize) -> usize {
        let even = weights.tiles().div_ceil(self.tiles()).is_multiple_of(2) && target.multiprocessors.is_multiple_of(2);
        if target.warpgroup_mma && even && tokens > 128 { 2 } else { 1 }
    }

    fn pieces(self, weights: &Packed, tokens: usize) -> usize {
        tokens.div_ceil(self.tokens) * weights.tiles().div_ceil(self.tiles()) * self.splits
    }

    fn partial_bytes(self, weights: &Packed, tokens: usize) -> usize {
        if self.splits > 1 { self.slices * tokens * weights.tiles() * TILE_ROWS * 4 } else { 0 }
    }

    fn fits(self, target: &Target, weights: &Packed, tokens: usize) -> bool {
        // Dense weights need no registers for their expansion.
        let accumulators = if self.warps > 8 {
            96
        } else if weights.layout.is_dense() && target.warpgroup_mma {
            176
        } else {
            128
        };
        self.accumulators() <= accumulators
            && self.stages(target, weights) >= 1 + unit_stages(target, weights) + usize::from(target.warpgroup_mma)
            && self.partial_bytes(weights, tokens) <= MOST_PARTIAL_BYTES
            && (self.splits == 1 || tokens <= usize::from(u16::MAX))
    }

    /// A rough time in clock cycles, from an H100's rates for one multiprocessor.
    fn cycles(self, target: &Target, weights: &Packed, tokens: usize) -> usize {
        const L2_BYTES: usize = 32;
        const MEMORY_BYTES: usize = 12;
        const EXPANSION: usize = 40;
        const PIECE_START: usize = 1500;
        const LAUNCH: usize = 4000;
        let multiply = if target.warpgroup_mma { self.tokens } else { self.tokens * 8 / 5 };
        let fetched_by_partner = self.tokens * UNIT_INPUTS * (self.cluster(target, weights, tokens) - 1);
        let fetch = (self.unit_bytes(weights) - fetched_by_partner) / L2_BYTES;
        let unit = (self.tiles() * (multiply + EXPANSION / 2).max(EXPANSION)).max(fetch);
        let own_slices = self.slices.div_ceil(self.splits);
        let output = self.tiles() * TILE_ROWS * self.tokens * if self.splits > 1 { 4 * own_slices } else { 2 };
        let piece = PIECE_START + weights.units() * own_slices / self.slices * unit + output / L2_BYTES;
        let blocks = self.pieces(weights, tokens).div_ceil(target.multiprocessors) * piece;
        let memory = weights.bytes() / (MEMORY_BYTES * target.multiprocessors);
        let reduce = LAUNCH + self.partial_bytes(weights, tokens) / (L2_BYTES * target.multiprocessors);
        blocks.max(memory) + blocks.min(memory) / 4 + if self.splits > 1 { reduce } else { 0 }
    }

    /// One copy brings one stage of each of a block's tiles. A row of a copy is 2 KiB at most, so a larger unit is two.
    fn weight_map(self, target: &Target, weights: &Packed) -> TensorMap {
        let rows = weights.layout.unit_bytes().div_ceil(2048);
        let row_bytes = weights.layout.unit_bytes() / rows;
        TensorMap {
            swizzled: false,
            dims: [row_bytes / 8, rows * weights.units(), weights.tiles()].map(|size| size as u64).to_vec(),
            strides: vec![row_bytes as u64, weights.tile_bytes() as u64],
            tile: [row_bytes / 8, rows / unit_stages(target, weights), self.tiles()].map(|size| size as u32).to_vec(),
        }
    }

    pub fn plan(self, planner: &mut Planner<'_>, product: &Product) {
        let (target, weights, tokens) = (planner.target, &product.weights, product.tokens);
        let (stages, pieces) = (self.stages(target, weights), self.pieces(weights, tokens));
        // A tensor map fills rows beyond the end with zeros, but slowly, so the tokens are dealt evenly.
        let piece_tokens = tokens.div_ceil(tokens.div_ceil(self.tokens));
        let partial_bytes = self.partial_bytes(weights, tokens);
        let partials = if self.splits > 1 { planner.scratch(DataType::U8, &[partial_bytes]).place } else { None };
        let combine = match (self.slices, self.splits) {
            (1, _) => "kOneSlice",
            (_, 1) => "kHere",
            _ => "kLater",
        };
        let kernel = |source, name| {
            // The epilogue of a split product belongs to the reducing launch.
            let kernel = if self.splits > 1 { product.bare_kernel(source, name) } else { product.kernel(source, name) };
            kernel
                .with("TOKENS", self.tokens)
                .with("WARPS", self.warps)
                .with("WARP_TILES", self.warp_tiles)
                .with("STAGES", stages)
                .with("COMBINE", combine)
                .with("CLUSTER", self.cluster(target, weights, tokens))
        };
        let append_work = |call: Call| {
            let call = call.traffic(product.traffic()).reads(weights.place()).writes(partials);
            let sizes = [
                weights.units(),
                weights.tiles(),
                self.slices,
                self.splits,
                piece_tokens,
                tokens.div_ceil(self.tokens),
            ];
            sizes.into_iter().fold(product.append_output(call), Call::int)
        };
        let ring = stages * self.stage_bytes(target, weights);

        planner.launch(if target.warpgroup_mma {
            let (registers, feeder) = match (self.accumulators(), self.warps) {
                (..=64, _) => (0, 32),
                (_, 8) => (232, 128),
                _ => (160, 128),
            };
            let kernel = kernel("linear/gemm_wgmma.cu", "gemm_wgmma").with("REGISTERS", registers);
            let map = TensorMap {
                swizzled: true,
                dims: vec![weights.k as u64, tokens as u64, 1],
                strides: vec![product.x_stride as u64 * 2, (tokens * product.x_stride) as u64 * 2],
                tile: vec![64, piece_tokens as u32, 1],
            };
            let call = Call::new(kernel, [pieces.min(target.multiprocessors), 1, 1], self.warps * 32 + feeder);
            // More than half of the shared memory, so that no multiprocessor gets two blocks while another has none.
            let shared = (ring + stages * 16).max(target.shared_per_multiprocessor / 2);
            let call = call.shared(shared).arg(Arg::TensorMap { place: product.x, map });
            append_work(call.arg(Arg::TensorMap { place: weights.place(), map: self.weight_map(target, weights) }))
        } else {
            let call = Call::new(kernel("linear/gemm.cu", "gemm"), [pieces, 1, 1], self.warps * 32).shared(ring);
            append_work(call.reads_vectors(product.x).long(product.x_stride)).int(weights.k)
        });

        if self.splits > 1 {
            let grid = [(weights.tiles() * TILE_ROWS / 4).div_ceil(256), tokens, 1];
            let call = Call::new(product.kernel("linear/reduce.cu", "sum_slices"), grid, 256).traffic(partial_bytes);
            planner.launch(product.append_output(call.reads(partials)).int(weights.tiles()).int(self.slices));
        }
    }
}
