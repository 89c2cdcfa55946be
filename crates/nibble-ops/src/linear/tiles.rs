//! The static rule that picks a [`Gemm`]: the candidates, which of them fit, and estimates of their times.
//!
//! Only the order of the estimates counts, and no candidate has other bits than another. `refit.rs` times all
//! candidates on a GPU, and fits the [`Rates`] to them.

use std::cell::RefCell;
use std::collections::VecDeque;

use anyhow::{Context, Result};

use super::gemm::{Gemm, dense_on_hopper, unit_stages};
use super::layout::{MOST_SLICES, Packed, TILE_ROWS, UNIT_INPUTS};
use crate::Target;

/// Sums that wait for the reducing launch stay in L2 up to about this size.
const MOST_PARTIAL_BYTES: usize = 32 << 20;

/// What the estimates assume of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Rates {
    pub cycles: Cycles,
    pub dense: DenseNanoseconds,
}

/// For [`Gemm::cycles`]: one multiprocessor's rates and costs, in clock cycles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cycles {
    /// Bytes a cycle from L2, and to it.
    pub l2_bytes: usize,
    /// Bytes a cycle from memory, while all multiprocessors read.
    pub memory_bytes: usize,
    /// Turning one unit's codes into fragments. Half of it hides behind the tensor cores' work.
    pub expansion: usize,
    /// Filling the ring at the start of a piece.
    pub piece_start: usize,
    /// The launch that adds split slices, apart from its traffic.
    pub launch: usize,
}

/// For [`Gemm::dense_nanoseconds`]. Rates are in bytes a nanosecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct DenseNanoseconds {
    /// What L2 gives all busy multiprocessors together.
    pub l2_bytes: usize,
    /// The bounds on one multiprocessor's share of that.
    pub least_l2_bytes: usize,
    pub most_l2_bytes: usize,
    /// What one multiprocessor can take in, with what its cluster fetches for it.
    pub arriving_bytes: usize,
    pub memory_bytes: usize,
    /// Split slices' sums, each byte of which is written and read again.
    pub partial_bytes: usize,
    /// The tensor cores' time for one unit and 100 tokens.
    pub hundred_tokens: usize,
    /// Filling the ring at the start of a piece.
    pub piece_start: usize,
}

/// The cycles are round figures for an H100: 12 bytes a cycle on 132 multiprocessors at 1.75 GHz are 2.8 TB/s. The
/// nanoseconds are fitted to the times of Qwen2.5-7B's projections on that card.
pub(super) const RATES: Rates = Rates {
    cycles: Cycles { l2_bytes: 32, memory_bytes: 12, expansion: 40, piece_start: 1500, launch: 4000 },
    dense: DenseNanoseconds {
        l2_bytes: 6400,
        least_l2_bytes: 57,
        most_l2_bytes: 110,
        arriving_bytes: 120,
        memory_bytes: 3000,
        partial_bytes: 2000,
        hundred_tokens: 69,
        piece_start: 1000,
    },
};

/// The number of slices that K is cut into, and with it the bits. Fusing projections changes none of the arguments.
/// With many tokens, or a wide matrix, there is enough work without splitting K, and accumulators are scarce.
pub(super) fn slices(target: &Target, weights: &Packed, tokens: usize, wide: bool) -> usize {
    let most = match tokens {
        _ if target.batch_invariant || weights.layout.is_dense() => MOST_SLICES,
        ..=8 => MOST_SLICES,
        _ if wide => 1,
        9..=128 => 4,
        129..=256 if target.warpgroup_mma => 4,
        129..=256 => 2,
        _ => 1,
    };
    most.min(weights.units())
}

/// The shape with the least estimated time.
pub(super) fn choose(target: &Target, weights: &Packed, tokens: usize, slices: usize) -> Result<Gemm> {
    type Question = (Target, Packed, usize, usize);
    // Every layer asks the same, and weighing the candidates would be a quarter of a plan's time.
    const REMEMBERED: usize = 32;
    thread_local! {
        // Threads that plan together meet a new question at the same time, and would put one another to sleep at a lock.
        static ANSWERS: RefCell<VecDeque<(Question, Gemm)>> = const { RefCell::new(VecDeque::new()) };
    }
    let question = (target.clone(), Packed { address: 0, ..*weights }, tokens, slices);
    ANSWERS.with_borrow_mut(|answers| {
        if let Some(&(_, gemm)) = answers.iter().find(|answer| answer.0 == question) {
            return Ok(gemm);
        }
        let gemm = quickest(target, weights, tokens, slices)?;
        answers.truncate(REMEMBERED - 1);
        answers.push_front((question, gemm));
        Ok(gemm)
    })
}

fn quickest(target: &Target, weights: &Packed, tokens: usize, slices: usize) -> Result<Gemm> {
    let candidates = candidates(target, weights, tokens, slices);
    // Whether these fit does not depend on the tokens.
    let serves_all = |gemm: &Gemm| gemm.tokens <= 128 || weights.layout.is_dense();
    let is_general = |gemm: &Gemm| gemm.splits == 1 && gemm.cluster == [1, 1] && serves_all(gemm);
    let stand_ins = candidates.iter().filter(|gemm| target.stand_ins && is_general(gemm));
    (stand_ins.max_by_key(|gemm| gemm.tiles() * gemm.tokens))
        .or_else(|| candidates.iter().min_by_key(|gemm| gemm.estimate(&RATES, target, weights, tokens)))
        .copied()
        .context("the GPU has too little shared memory")
}

/// The shapes that fit, and that are worth a compilation for this many tokens.
pub(super) fn candidates(target: &Target, weights: &Packed, tokens: usize, slices: usize) -> Vec<Gemm> {
    let dense = dense_on_hopper(target, weights);
    // As (warps, tiles of each).
    let shapes: &[_] = match (dense, target.warpgroup_mma) {
        (true, _) => &[(8, 1), (12, 1), (4, 1)],
        (_, true) => &[(8, 1), (12, 1), (8, 2)],
        _ => &[(8, 1), (8, 2)],
    };
    let token_tiles: &[usize] = match tokens {
        ..=16 => &[16],
        17..=32 => &[32],
        33..=64 => &[64],
        _ if dense => &[192, 176, 160, 128, 96, 64],
        // The widest tile that the registers hold expands each weight the fewest times.
        129..=192 if target.warpgroup_mma => &[192, 96, 64],
        193..=256 if target.warpgroup_mma => &[256, 128, 96, 64],
        513.. if target.warpgroup_mma && slices == 1 => &[256, 128, 96, 64],
        513.. if target.warpgroup_mma => &[192, 128, 96, 64],
        _ if target.warpgroup_mma => &[128, 96, 64],
        _ => &[128, 64],
    };
    // Clusters pay once L2 is the limit. With quantised weights that is x's doing, and only in long launches.
    let clusters: &[_] = match tokens {
        257.. if dense => &[[1, 1], [2, 1], [1, 2], [2, 2], [4, 1]],
        33.. if dense => &[[1, 1], [2, 1], [1, 2], [2, 2]],
        129.. if target.warpgroup_mma => &[[2, 1], [1, 1]],
        _ => &[[1, 1]],
    };
    let mut candidates = Vec::new();
    for &tile_tokens in token_tiles {
        for &(warps, warp_tiles) in shapes.iter().filter(|shape| shape.0 > 4 || tile_tokens <= 64) {
            for splits in [1, 2, 4, 8].map(|splits| slices.min(splits)) {
                let with = |&cluster| Gemm { tokens: tile_tokens, warps, warp_tiles, slices, splits, cluster };
                candidates.extend(clusters.iter().map(with).filter(|gemm| gemm.fits(target, weights, tokens)));
            }
        }
    }
    candidates
}

impl Gemm {
    /// Every block of a cluster needs work, and all clusters must be resident at once. Those of four leave some
    /// multiprocessors of a GPC unused, so they count on six in seven.
    fn clusters_fit(self, target: &Target, weights: &Packed, tokens: usize) -> bool {
        let ([across, down], blocks) = (self.cluster, self.token_blocks(tokens));
        let resident = match across * down {
            4 => self.pieces(weights, tokens) * 7 <= target.multiprocessors * 6,
            size => target.multiprocessors.is_multiple_of(size),
        };
        let busy = tokens > self.tokens * (down - 1) && tokens.div_ceil(tokens.div_ceil(blocks)) == blocks;
        resident && busy && weights.tiles().div_ceil(self.tiles()).is_multiple_of(across)
    }

    fn fits(self, target: &Target, weights: &Packed, tokens: usize) -> bool {
        // The registers that a thread can spare for sums. Twelve warps have fewer each than eight, and the expansion
        // takes some for each tile of quantised weights.
        let accumulators = match (self.warps > 8, dense_on_hopper(target, weights)) {
            (true, false) => 96,
            (false, _) if target.warpgroup_mma && self.warp_tiles == 1 => 192,
            _ => 128,
        };
        self.accumulators() <= accumulators
            && self.clusters_fit(target, weights, tokens)
            && self.stages(target, weights) >= 1 + unit_stages(target, weights) + usize::from(target.warpgroup_mma)
            && self.partial_bytes(weights, tokens) <= MOST_PARTIAL_BYTES
            && (self.splits == 1 || tokens <= usize::from(u16::MAX))
    }

    /// A time in a unit that all candidates of one product share.
    pub fn estimate(self, rates: &Rates, target: &Target, weights: &Packed, tokens: usize) -> usize {
        if dense_on_hopper(target, weights) {
            self.dense_nanoseconds(&rates.dense, target, weights, tokens)
        } else {
            self.cycles(&rates.cycles, target, weights, tokens)
        }
    }

    /// A block takes the longer of arithmetic and fetching for each unit, and the pieces run in waves.
    fn cycles(self, rates: &Cycles, target: &Target, weights: &Packed, tokens: usize) -> usize {
        // `wgmma` multiplies one unit by one token in a cycle, and `mma.sync` reaches five eighths of that.
        let multiply = if target.warpgroup_mma { self.tokens } else { self.tokens * 8 / 5 };
        let fetched_by_partner = self.tokens * UNIT_INPUTS * (self.cluster[0] - 1);
        let fetch = (self.unit_bytes(weights) - fetched_by_partner) / rates.l2_bytes;
        let unit = (self.tiles() * (multiply + rates.expansion / 2).max(rates.expansion)).max(fetch);
        let own_slices = self.slices.div_ceil(self.splits);
        let output = self.tiles() * TILE_ROWS * self.tokens * if self.splits > 1 { 4 * own_slices } else { 2 };
        let piece = rates.piece_start + weights.units() * own_slices / self.slices * unit + output / rates.l2_bytes;
        let blocks = self.pieces(weights, tokens).div_ceil(target.multiprocessors) * piece;
        let memory = weights.bytes() / (rates.memory_bytes * target.multiprocessors);
        let reduce = rates.launch + self.partial_bytes(weights, tokens) / (rates.l2_bytes * target.multiprocessors);
        overlapped(blocks, memory, 4) + if self.splits > 1 { reduce } else { 0 }
    }

    /// The same for dense weights on Hopper, which L2 limits far more.
    fn dense_nanoseconds(self, rates: &DenseNanoseconds, target: &Target, weights: &Packed, tokens: usize) -> usize {
        let pieces = self.pieces(weights, tokens);
        let l2_share = rates.l2_bytes / pieces.min(target.multiprocessors);
        let rate = l2_share.max(rates.least_l2_bytes).min(rates.most_l2_bytes);
        let requested = self.tokens * UNIT_INPUTS * 2 / self.cluster[0]
            + self.tiles() * weights.layout.unit_bytes() / self.cluster[1];
        let fetch = (requested / rate).max(self.unit_bytes(weights) / rates.arriving_bytes);
        let unit = overlapped(fetch, self.tiles() * self.tokens * rates.hundred_tokens / 100, 8);
        let piece = rates.piece_start + weights.units() * self.slices.div_ceil(self.splits) / self.slices * unit;
        let blocks = pieces.div_ceil(target.multiprocessors) * piece;
        overlapped(blocks, weights.bytes() / rates.memory_bytes, 8)
            + self.partial_bytes(weights, tokens) / rates.partial_bytes
    }
}

/// The time of two things that run at once, if one part in `parts` of the shorter fails to hide behind the longer.
fn overlapped(a: usize, b: usize, parts: usize) -> usize {
    a.max(b) + a.min(b) / parts
}
