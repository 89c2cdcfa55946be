//! The few-token kernel, `kernels/packed/decode.cu`. Its launch does not depend on the sequences' lengths.

use anyhow::{Context, Result};
use nibble_graph::packed::{CacheFormat, FIRST_TOKENS};

use super::Packed;
use crate::attention::decode::{MOST_TOKENS, Tiling, is_chained, phase_of};
use crate::attention::problem::Problem;
use crate::{Call, Planner, Target};

const WARPS: usize = 8;
/// Of a block that has a multiprocessor's registers to itself.
const MOST_WARPS: usize = 12;
const MOST_COLUMNS: usize = 8;
const MOST_STAGES: usize = 3;
pub(super) const LONGEST_STRIP: usize = 32;
const EXACT_STRIP: usize = 16;

/// How a block streams the cache.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Rings {
    warps: usize,
    /// The rows that a warp takes at once.
    strip: usize,
    stages: usize,
}

/// What the size of the kernel's `Shared` depends on, besides the rings.
#[derive(Clone, Copy)]
struct Sizes {
    formats: [CacheFormat; 2],
    row_bytes: [usize; 2],
    head_size: usize,
    padded: usize,
    columns: usize,
    has_recent: bool,
}

impl Sizes {
    /// The size of `Shared` in `packed/decode.cuh`, member by member. The kernel asserts that the two agree.
    fn shared_bytes(&self, Rings { warps, strip, stages }: Rings) -> usize {
        // A table has an entry for each pair of codes, with a word for each lane. Equal widths share one.
        let [keys, values] = self.formats.map(|format| if format.bits() < 8 { 1 << (2 * format.bits()) } else { 0 });
        let tables = 32 * 4 * if keys == values { keys.max(1) } else { keys + values };
        // A `Strip` is four runs of rows, each in the vectors around it: a run may start 14 bytes into one. Runs lie
        // 2 vectors more than a multiple of 4 apart, which spreads them over the banks.
        let strip_bytes = |row_bytes: usize| {
            let run = strip / 4 * row_bytes;
            let vectors = (run + 14 + run % 16).div_ceil(16);
            4 * ((vectors + 1) / 4 * 4 + 2) * 16
        };
        let ring = stages * self.row_bytes.into_iter().map(strip_bytes).sum::<usize>();
        // A warp's fp32 results take its ring's place in the end: for each column, the channels and the softmax's state.
        let partials = self.columns * (4 * self.padded + 16);
        let queries = self.columns * 2 * (self.padded + 8);
        let staging = warps.max(WARPS) * 2 * self.head_size;
        // The first and the newest exact rows, and each lane's `Rotated` of a key and a value; or two packed rows.
        let staged = (FIRST_TOKENS + EXACT_STRIP) * (4 * self.padded + 16) + 2 * 32 * (self.padded / 8 + 12);
        let newest_rows = if self.has_recent { staged } else { 2 * (self.padded + 16) };
        tables + warps * ring.max(partials) + queries + staging + newest_rows + 16
    }

    /// The most warps, and then the longest strips, that leave room for two stages.
    fn rings(&self, room: usize, invariant: bool, chained: bool) -> Option<Rings> {
        // Warps and strips shape the order of summation.
        let deciding = Self { columns: if invariant { MOST_COLUMNS } else { self.columns }, ..*self };
        [(MOST_WARPS, LONGEST_STRIP), (WARPS, LONGEST_STRIP), (WARPS, 16), (WARPS / 2, 16), (WARPS / 4, 16)]
            .into_iter()
            .skip(usize::from(chained || invariant))
            .flat_map(|(warps, strip)| (2..=MOST_STAGES).rev().map(move |stages| Rings { warps, strip, stages }))
            .find(|&rings| deciding.shared_bytes(rings) <= room)
    }
}

/// The kernel's variant for a step.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    sizes: Sizes,
    rings: Rings,
    chained: bool,
}

impl Choice {
    pub fn new(target: &Target, problem: &Problem, formats: [CacheFormat; 2], padded: usize) -> Result<Self> {
        let takes_prompts = target.batch_invariant && problem.longest() > MOST_TOKENS;
        let columns = if problem.usual_columns() <= 4 && !takes_prompts { 4 } else { MOST_COLUMNS };
        let chained = is_chained(problem);
        let (Problem { row_bytes, head_size, .. }, has_recent) = (*problem, problem.settings.recent.is_some());
        let sizes = Sizes { formats, row_bytes, head_size, padded, columns, has_recent };
        let rings = sizes.rings(target.half_shared(), target.batch_invariant, chained);
        Ok(Self { sizes, rings: rings.context("the GPU has too little shared memory")?, chained })
    }

    pub fn tiling(&self, target: &Target) -> Tiling {
        let tile_keys = self.rings.warps * self.rings.strip;
        Tiling {
            blocks: target.multiprocessors,
            columns: self.sizes.columns,
            tile_keys,
            chunk_tiles: 0,
            whole: target.batch_invariant,
        }
    }
}

pub(super) fn plan(planner: &mut Planner<'_>, packed: &Packed<'_>, fused: bool) -> Result<()> {
    let (target, &Packed { problem, formats, padded, .. }) = (planner.target, packed);
    let choice @ Choice { sizes, rings, chained } = Choice::new(target, problem, formats, padded)?;
    let tiling = choice.tiling(target);
    // Outside the chain two blocks can land on one multiprocessor and take twice as long, unless they do not fit.
    let over_half = (target.shared_per_multiprocessor / 2).clamp(target.half_shared(), target.shared_per_block);
    let kernel = packed
        .encoder("packed/decode.cu", "packed_decode")
        .with("KEYS", tiling.tile_keys)
        .with("SOFTCAP", u8::from(problem.settings.softcap.is_some()))
        .with("COLUMNS", tiling.columns)
        .with("WARPS", rings.warps.max(WARPS))
        .with("STRIP", rings.strip)
        .with("STAGES", rings.stages)
        .with("FUSED", u8::from(fused));
    let launched = kernel
        .clone()
        .with("BLOCKS", 1 + usize::from(target.shares_multiprocessors() && rings.warps <= WARPS))
        .with("SHARED_BYTES", sizes.shared_bytes(rings));
    let mut call = Call::new(launched, [tiling.blocks, 1, 1], 32 * rings.warps.max(WARPS))
        .shared_at_least(if chained { target.half_shared() } else { over_half })
        .traffic(problem.traffic());
    let read_early =
        packed.centring.into_iter().chain(packed.recent.iter().flat_map(|recent| [Some(recent.rows), recent.slots]));
    call.early_reads.extend(read_early.flatten().filter(|_| fused).map(|place| place.buffer));
    let append = |planner: &mut Planner<'_>, call| {
        packed.append_recent(tiling.append(planner, problem, problem.append_scoring(packed.append_inputs(call)), fused))
    };
    let call = append(planner, call);
    planner.launch(call);
    if fused {
        planner.offer(|planner| phase_of(planner, problem, 1, kernel, append));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(formats: [CacheFormat; 2], padded: usize, columns: usize) -> Sizes {
        let row_bytes = formats.map(|format| format.row_bytes(padded).unwrap());
        Sizes { formats, row_bytes, head_size: padded, padded, columns, has_recent: true }
    }

    #[test]
    fn every_pair_of_formats_fits_the_smallest_gpu_and_invariance_fixes_the_order() {
        for formats in CacheFormat::ALL.into_iter().flat_map(|keys| CacheFormat::ALL.map(|values| [keys, values])) {
            for padded in [64, 128, 256] {
                let rings =
                    |columns| sizes(formats, padded, columns).rings(Target::SMALLEST.half_shared(), true, columns == 4);
                assert_eq!(rings(4).unwrap(), rings(8).unwrap());
            }
        }
        let usual = sizes([CacheFormat::Turbo3; 2], 128, 4).rings(Target::SMALLEST.half_shared(), false, true).unwrap();
        assert_eq!((usual.warps, usual.strip), (8, 32));
    }
}
