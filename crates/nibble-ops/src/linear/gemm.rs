//! The many-token kernels, `kernels/linear/gemm*.cu`: their shapes and their launches.

use nibble_device::{KernelSpec, TensorMap};
use nibble_graph::DataType;

use super::Product;
use super::layout::{MOST_SLICES, Packed, TILE_ROWS, UNIT_INPUTS};
use crate::norm::row_threads;
use crate::{Call, Place, Planner, Target};

/// A deeper ring only lengthens the queues to memory.
const MOST_UNITS: usize = 5;
const MOST_HALF_UNITS: usize = 24;
/// Leaves room for a small kernel's block on the same multiprocessor.
pub(super) const SPARE_SHARED: usize = 4096;

/// Pieces that run together share a band of x, which stays in L2 while all the weights pass. Hopper's holds this much.
const BAND_BYTES: usize = 16 << 20;
/// The fewest half units in a ring that keep the tensor cores busy.
const LEAST_HALF_UNITS: usize = 4;

/// The tokens in a band, if each has `row_bytes`. Weights that stay in L2 themselves gain nothing by a wide one.
pub(super) fn band_tokens(target: &Target, row_bytes: usize, weight_bytes: usize) -> usize {
    if target.warpgroup_mma && 2048 * row_bytes <= BAND_BYTES && weight_bytes > BAND_BYTES { 2048 } else { 1024 }
}

/// Whether 16-bit weights go through `wgmma`, where L2 and not arithmetic is the limit.
pub(super) fn dense_on_hopper(target: &Target, weights: &Packed) -> bool {
    target.warpgroup_mma && weights.layout.is_dense()
}

/// The stages that one unit of K is cut into.
pub(super) fn unit_stages(target: &Target, weights: &Packed) -> usize {
    if dense_on_hopper(target, weights) { 2 } else { 1 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gemm {
    /// In a block's output tile.
    pub tokens: usize,
    pub warps: usize,
    pub warp_tiles: usize,
    pub slices: usize,
    /// Blocks that share the slices of one output tile.
    pub splits: usize,
    /// Blocks that work in step: ranges of rows that share x, by ranges of tokens that share the weights.
    pub cluster: [usize; 2],
}

impl Gemm {
    pub fn tiles(self) -> usize {
        self.warps * self.warp_tiles
    }

    pub fn accumulators(self) -> usize {
        self.warp_tiles * self.tokens / 2 * if self.slices > 1 && self.splits == 1 { 2 } else { 1 }
    }

    /// The bytes of x and of the weights for one unit of K.
    pub fn unit_bytes(self, weights: &Packed) -> usize {
        self.tokens * UNIT_INPUTS * 2 + self.tiles() * weights.layout.unit_bytes()
    }

    /// Of an output tile in shared memory.
    pub fn output_bytes(self) -> usize {
        self.tokens * self.tiles() * TILE_ROWS * 2
    }

    fn stage_bytes(self, target: &Target, weights: &Packed) -> usize {
        self.unit_bytes(weights) / unit_stages(target, weights)
    }

    pub fn stages(self, target: &Target, weights: &Packed) -> usize {
        // The portable ring has one stage fewer for the weights than for x.
        let room = if target.warpgroup_mma {
            target.shared_per_block - SPARE_SHARED
        } else {
            target.shared_per_block + self.tiles() * weights.layout.unit_bytes()
        };
        let fitting = room / self.stage_bytes(target, weights);
        fitting.min(if unit_stages(target, weights) > 1 { MOST_HALF_UNITS } else { MOST_UNITS })
    }

    /// The ring's stages beside an output tile (`kernels/linear/staged_output.cuh`), if that fits and pays.
    fn stages_if_staged(self, target: &Target, product: &Product) -> Option<usize> {
        let is_wide = self.tokens >= 192 && self.splits == 1 && self.warps == 8;
        let serves = target.warpgroup_mma && !product.weights.layout.is_dense() && product.can_stage() && is_wide;
        let room = target.shared_per_block.saturating_sub(SPARE_SHARED + self.output_bytes());
        Some(room / self.unit_bytes(&product.weights) * 2).filter(|&stages| serves && stages >= LEAST_HALF_UNITS)
    }

    /// The stages whose weights are requested before the wait. They hold up the loads of the small launches ahead, which
    /// pays only where weights are large.
    fn early_stages(self, target: &Target, weights: &Packed) -> usize {
        let wanted = if !weights.layout.is_dense() {
            2
        } else if self.splits > 1 {
            6
        } else {
            usize::MAX
        };
        wanted.min(self.stages(target, weights))
    }

    pub fn token_blocks(self, tokens: usize) -> usize {
        tokens.div_ceil(self.tokens).next_multiple_of(self.cluster[1])
    }

    /// A tensor map fills rows beyond the end with zeros, but slowly, so the tokens are dealt evenly.
    pub fn piece_tokens(self, tokens: usize) -> usize {
        tokens.div_ceil(self.token_blocks(tokens))
    }

    pub fn pieces(self, weights: &Packed, tokens: usize) -> usize {
        self.token_blocks(tokens) * weights.tiles().div_ceil(self.tiles()) * self.splits
    }

    pub fn partial_bytes(self, weights: &Packed, tokens: usize) -> usize {
        if self.splits > 1 { self.slices * tokens * weights.tiles() * TILE_ROWS * 4 } else { 0 }
    }

    /// A kernel with the parameters of `kernels/linear/gemm_work.cuh`, but for `STAGES`.
    pub fn kernel(self, product: &Product, source: &'static str, name: &str) -> KernelSpec {
        let combine = match (self.slices, self.splits) {
            (1, _) => "kOneSlice",
            (_, 1) => "kHere",
            _ => "kLater",
        };
        // The epilogue of a split product belongs to the reducing launch.
        let kernel =
            if self.splits > 1 { product.bare_kernel(source, name) } else { product.gemm_kernel(source, name) };
        kernel
            .with("TOKENS", self.tokens)
            .with("WARPS", self.warps)
            .with("WARP_TILES", self.warp_tiles)
            .with("COMBINE", combine)
            .with("CLUSTER", self.cluster[0] * self.cluster[1])
            .with("CLUSTER_ACROSS", self.cluster[0])
    }

    /// Appends that file's `Work`.
    pub fn append_work(self, call: Call, product: &Product, band_tokens: usize, partials: Option<Place>) -> Call {
        let weights = &product.weights;
        let cuts = (0..MOST_SLICES + 2).map(|slice| weights.units() * slice.min(self.slices) / self.slices);
        call.traffic(product.traffic()).nested("work", |call| {
            product
                .append_output("out", call.reads("weights", weights.place()).writes("partials", partials))
                .int("units", weights.units())
                .int("tiles", weights.tiles())
                .int("slices", self.slices)
                .int("splits", self.splits)
                .array("cuts", cuts, Call::int)
                .int("piece_tokens", self.piece_tokens(product.tokens))
                .int("token_blocks", self.token_blocks(product.tokens))
                .int("band_tokens", band_tokens)
        })
    }

    pub fn plan(self, planner: &mut Planner<'_>, product: &Product) {
        let (target, weights, tokens) = (planner.target, &product.weights, product.tokens);
        let staged = self.stages_if_staged(target, product);
        let (stages, pieces) = (staged.unwrap_or_else(|| self.stages(target, weights)), self.pieces(weights, tokens));
        let partial_bytes = self.partial_bytes(weights, tokens);
        let partials = if self.splits > 1 { planner.scratch(DataType::U8, &[partial_bytes]).place } else { None };
        let kernel = |source, name| self.kernel(product, source, name).with("STAGES", stages);
        let append_work =
            |call| self.append_work(call, product, band_tokens(target, 2 * weights.k, weights.bytes()), partials);

        planner.launch(if target.warpgroup_mma {
            let (registers, feeder) = match (self.accumulators(), self.warps) {
                (..=64, _) => (0, 32),
                (_, 8) => (232, 128),
                _ => (160, 128),
            };
            let kernel = kernel("linear/gemm_wgmma.cu", "gemm_wgmma").with("REGISTERS", registers);
            let kernel = kernel.with("STAGED_OUTPUT", u8::from(staged.is_some()));
            let map = TensorMap {
                swizzled: true,
                dims: [weights.k as u64, tokens as u64, 1],
                strides: [product.x_stride as u64 * 2, (tokens * product.x_stride) as u64 * 2],
                tile: [64, self.piece_tokens(tokens) as u32, 1],
            };
            // Where memory is the limit, equal waves on fewer multiprocessors are quicker than a last wave of a few pieces.
            let waves = pieces.div_ceil(target.multiprocessors);
            let equal_waves = tokens <= 32 && !weights.layout.is_dense();
            let blocks = if equal_waves { pieces.div_ceil(waves) } else { pieces.min(target.multiprocessors) };
            let call = Call::new(kernel, [blocks, 1, 1], self.warps * 32 + feeder);
            // More than half of the shared memory, so that no multiprocessor gets two blocks while another has none.
            let call = call.shared_at_least(target.shared_per_multiprocessor / 2).tensor_map("x", product.x, map);
            let weight_map = weights.unit_map(unit_stages(target, weights), self.tiles() / self.cluster[1]);
            append_work(call.tensor_map("weights", weights.place(), weight_map))
                .int("early_stages", self.early_stages(target, weights))
        } else {
            let call = Call::new(kernel("linear/gemm.cu", "gemm"), [pieces, 1, 1], self.warps * 32);
            append_work(call.reads_vectors("x", product.x).long("x_stride", product.x_stride)).int("k", weights.k)
        });

        if let Some((gain, normalized)) = product.next_norm {
            // With few tokens, most multiprocessors would stand by while the others read the slices.
            let threads = row_threads(product.width);
            let spreads = target.cluster_stores && threads == MOST_SLICES * 32 && 2 * tokens <= target.multiprocessors;
            let cluster = if spreads { 4 } else { 1 };
            let kernel = product.kernel("linear/reduce_norm.cu", "sum_slices_norm");
            let kernel = kernel.with("SLICES", self.slices).with("CLUSTER", cluster);
            let call = Call::new(kernel, [tokens * cluster, 1, 1], threads / cluster).traffic(partial_bytes);
            planner.launch(
                product
                    .append_output("out", call.reads("partials", partials))
                    .int("tiles", weights.tiles())
                    .reads_vectors("gain", gain.place)
                    .writes_vectors("normalized", normalized)
                    .float("inverse_width", 1.0 / product.width as f32)
                    .float("epsilon", gain.epsilon),
            );
        } else if self.splits > 1 {
            let grid = [(weights.tiles() * TILE_ROWS / 4).div_ceil(256), tokens, 1];
            let call = Call::new(product.kernel("linear/reduce.cu", "sum_slices"), grid, 256).traffic(partial_bytes);
            planner.launch(
                product
                    .append_output("out", call.reads("partials", partials))
                    .int("tiles", weights.tiles())
                    .int("slices", self.slices),
            );
        }
    }
}
