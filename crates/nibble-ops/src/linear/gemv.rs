//! The few-token kernels, `kernels/linear/gemv*.cu`: which of them serves, how its shared memory is divided, and its
//! launch.

use nibble_device::KernelSpec;

use super::layout::{MOST_SLICES, Packed, UNIT_INPUTS};
use super::{Gain, Product};
use crate::persistent::{MOST_TOKENS, token_class};
use crate::{Call, Target};

/// A lane keeps its share of the gain in registers.
const MOST_NORM_INPUTS: usize = 8192;
/// How much of the next launch's weights each block asks for in L2, where it leaves that launch no room.
const UPCOMING_BYTES: usize = 48 << 10;
/// The tiles of a narrow second matrix (`narrow.cuh`) that one block takes.
const NARROW_TILES: usize = 2;
/// The bytes of one token's sums for one tile.
const SUM_BYTES: usize = MOST_SLICES * 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gemv {
    x: Inputs,
    /// Stages in a warp's ring.
    depth: usize,
    stage_units: usize,
    /// The blocks that take the main matrix. Any others take the narrow one.
    pub blocks: usize,
}

/// Where x is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Inputs {
    /// Whole in shared memory, beside the sums of a batch of this many tiles.
    Resident { batch: usize },
    /// It passes through this many buffers of one unit for each warp.
    Streamed { buffers: usize },
}

/// Whether a launch's blocks start while those of the launch ahead still run on the same multiprocessors.
fn runs_beside_previous(target: &Target) -> bool {
    target.overlaps() && target.shares_multiprocessors()
}

impl Gemv {
    /// `None` if there are too many tokens.
    pub fn choose(target: &Target, weights: &Packed, narrow: Option<Packed>, tokens: usize) -> Option<Self> {
        if tokens > MOST_TOKENS {
            return None;
        }
        // The two products share the kernel's epilogue.
        let narrow = narrow.filter(|narrow| narrow.rows.is_multiple_of(2) && weights.rows.is_multiple_of(2));
        let narrow_blocks = narrow.map(|narrow| narrow.tiles().div_ceil(NARROW_TILES));
        let blocks =
            target.multiprocessors - narrow_blocks.filter(|blocks| 4 * blocks <= target.multiprocessors).unwrap_or(0);
        Self::resident(target, weights, tokens, blocks).or_else(|| Self::streamed(target, weights, blocks))
    }

    fn resident(target: &Target, weights: &Packed, tokens: usize, blocks: usize) -> Option<Self> {
        const WARPS: usize = 2 * MOST_SLICES;
        /// Barriers and sums of squares.
        const FIXED_BYTES: usize = 896;
        // Each pair of outputs in a batch needs a thread of its own.
        let most_batch = weights.tiles().div_ceil(blocks).next_multiple_of(2).min(WARPS * 32 / 8 / token_class(tokens));
        let x_bytes = tokens * (weights.units().next_multiple_of(MOST_SLICES) * UNIT_INPUTS * 2 + 16);
        // As (depth, stage units), the best first.
        let rings: &[_] = if weights.layout.is_dense() { &[(1, 1)] } else { &[(2, 2), (3, 1), (2, 1)] };
        rings.iter().find_map(|&(depth, stage_units)| {
            let rings = WARPS * depth * stage_units * weights.layout.unit_bytes();
            let left = target.half_shared().checked_sub(FIXED_BYTES + x_bytes + rings)?;
            let batch = most_batch.min(left / (tokens * SUM_BYTES) / 2 * 2);
            (batch > 0).then_some(Self { x: Inputs::Resident { batch }, depth, stage_units, blocks })
        })
    }

    fn streamed(target: &Target, weights: &Packed, blocks: usize) -> Option<Self> {
        // As many units as a lane's registers hold.
        let group = (16 / weights.layout.bits).min(3);
        // As (depth, stage units, buffers), the best first.
        let shapes = [(3, group, 1), (2, group, 2), (2, group, 1), (3, 1, 1)];
        shapes.into_iter().filter(|&(.., buffers)| buffers == 1 || target.arch >= 90).find_map(
            |(depth, stage_units, buffers)| {
                let gemv = Self { x: Inputs::Streamed { buffers }, depth, stage_units, blocks };
                (gemv.streamed_bytes(weights, depth, buffers) <= target.half_shared()).then_some(gemv)
            },
        )
    }

    /// The size of `gemv_streamed.cuh`'s `Shared`.
    fn streamed_bytes(self, weights: &Packed, depth: usize, buffers: usize) -> usize {
        let ring = depth * self.stage_units * weights.layout.unit_bytes() + 32;
        MOST_SLICES * (ring + buffers * MOST_TOKENS * (UNIT_INPUTS * 2 + 16))
            + self.stage_units * MOST_TOKENS * SUM_BYTES
    }

    pub fn takes_narrow(self, target: &Target) -> bool {
        self.blocks < target.multiprocessors
    }

    pub fn streams(self) -> bool {
        matches!(self.x, Inputs::Streamed { .. })
    }

    /// Whether the kernel can apply a norm to x itself.
    pub fn can_normalize(self, weights: &Packed) -> bool {
        !self.streams() && weights.k <= MOST_NORM_INPUTS && weights.k.is_multiple_of(8)
    }

    fn warps(self) -> usize {
        if self.streams() { MOST_SLICES } else { 2 * MOST_SLICES }
    }

    /// Whether a block's two rows of warps split a tile between them where it has an odd number (`gemv_warps.cuh`).
    fn splits_tile(self, target: &Target, weights: &Packed, batch: usize) -> bool {
        let longest = weights.tiles().div_ceil(self.blocks);
        target.arch >= 90 && (3..=batch).contains(&longest) && longest % 2 == 1 && weights.units() >= 2 * MOST_SLICES
    }

    /// When to fill the rings' last slots, in nanoseconds: shortly before the previous product can have ended. It pays
    /// only where one token streams weights that fill the rings.
    fn late_fill(self, target: &Target, product: &Product, previous: Option<&Packed>) -> Option<usize> {
        // Both were found by timing whole models on an H100. Neither changes any bits.
        /// The wait where the launch ahead is short or is no product, so that its weights do not tell its time.
        const EARLIEST: usize = 2500;
        /// About the latency of memory, so that the slots' weights arrive as the launch ahead ends.
        const LEAD: usize = 700;
        let warps = target.multiprocessors * self.warps();
        let rings = warps * self.depth * self.stage_units * product.weights.layout.unit_bytes();
        let pays = runs_beside_previous(target)
            && product.tokens == 1
            && self.depth > 1
            && product.weights.bytes() * 10 >= rings * 9;
        let previous_time = previous.map_or(0, Packed::bytes).checked_div(target.memory_bytes_per_ns).unwrap_or(0);
        pays.then_some(previous_time.saturating_sub(LEAD).max(EARLIEST))
    }

    /// Appends a `Matrix` of `matrix.cuh`, dealt to this many blocks. Where launches overlap, equal shares that leave a
    /// few blocks idle are quicker than shares of two sizes.
    fn append_matrix(
        self,
        target: &Target,
        name: &'static str,
        call: Call,
        matrix: Option<&Packed>,
        blocks: usize,
    ) -> Call {
        let (tiles, tile_bytes) = matrix.map_or((0, 0), |matrix| (matrix.tiles(), matrix.tile_bytes()));
        let (longest, least_busy_tenths) = (tiles.div_ceil(blocks), if self.streams() { 8 } else { 9 });
        let equal = runs_beside_previous(target) && 10 * tiles >= least_busy_tenths * longest * blocks;
        let (block_tiles, longer_blocks) = if equal { (longest, 0) } else { (tiles / blocks, tiles % blocks) };
        call.nested(name, |call| {
            call.reads("weights", matrix.map(Packed::place))
                .int("tile_bytes", tile_bytes)
                .int("block_tiles", block_tiles)
                .int("longer_blocks", longer_blocks)
                .int("tiles", tiles)
        })
    }

    /// `neighbours` are the weights of the launch ahead, if that is a product, and of the step's next product.
    pub fn call(
        self,
        target: &Target,
        product: &Product,
        narrow: Option<&Product>,
        gain: Option<Gain>,
        neighbours: [Option<&Packed>; 2],
    ) -> Call {
        let (weights, [previous, upcoming]) = (&product.weights, neighbours);
        let depth = if target.prefetch { self.depth } else { 1 };
        let kernel = |source| {
            product
                .kernel(source, if target.prefetch { "gemv_splitk_pf" } else { "gemv_splitk" })
                .with("PREFETCH", u8::from(target.prefetch))
                .with("DEPTH", depth)
                .with("STAGE_UNITS", self.stage_units)
                .with("NARROW", u8::from(narrow.is_some()))
        };
        let start = |kernel: KernelSpec| {
            Call::new(kernel, [target.multiprocessors, 1, 1], self.warps() * 32)
                .shared_at_least(target.half_shared())
                .traffic(product.traffic() + narrow.map_or(0, Product::traffic))
        };
        let append_operands = |call: Call| {
            let call = call.reads_vectors("x", product.x).long("x_stride", product.x_stride);
            self.append_matrix(target, "matrix", product.append_output("out", call), Some(weights), self.blocks)
        };
        let call = match self.x {
            Inputs::Resident { batch } => {
                let late = self.late_fill(target, product, previous);
                let norm = match (gain, product.normalized) {
                    (None, _) => "kNoNorm",
                    (_, None) => "kPrivateNorm",
                    _ => "kSharedNorm",
                };
                let kernel = kernel("linear/gemv.cu")
                    .with("TOKENS", token_class(product.tokens))
                    .with("LATE_FILL", u8::from(late.is_some()))
                    .with("SPLIT_TILE", u8::from(self.splits_tile(target, weights, batch)))
                    .with("SHARES_SM", u8::from(target.shares_multiprocessors()))
                    .with("NORM", norm);
                start(kernel).nested("product", |call| {
                    let call = append_operands(call).reads("gain", gain.map(|gain| gain.place));
                    let call = call.writes_vectors("normalized", product.normalized);
                    self.append_matrix(target, "upcoming", call, upcoming, target.multiprocessors)
                        .int("upcoming_bytes", UPCOMING_BYTES)
                        .int("late_nanoseconds", late.unwrap_or(0))
                        .int("batch", batch)
                        .int("widest", weights.units().div_ceil(MOST_SLICES))
                        .int("k", weights.k)
                        .float("inverse_k", 1.0 / weights.k as f32)
                        .float("epsilon", gain.map_or(0.0, |gain| gain.epsilon))
                })
            }
            Inputs::Streamed { buffers } => {
                let kernel = kernel("linear/gemv_streamed.cu")
                    .with("X_DEPTH", buffers)
                    .with("SHARED_BYTES", self.streamed_bytes(weights, depth, buffers));
                start(kernel).nested("product", |call| append_operands(call).int("k", weights.k))
            }
        };
        let Some(narrow) = narrow else { return call };
        narrow.append_output("narrow_out", call).nested("narrow", |call| {
            call.reads("weights", narrow.weights.place())
                .int("first_block", self.blocks)
                .int("tiles", narrow.weights.tiles())
        })
    }
}
