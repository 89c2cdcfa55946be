//! What PackedAttention does in place of GroupQueryAttention's kernels: those of `kernels/packed/`.

mod decode;
mod prefill;
mod recent;

use anyhow::{Result, ensure};
use nibble_device::KernelSpec;
use nibble_graph::DataType;
use nibble_graph::packed::{CacheFormat, SPARE_TOKENS, padded_head_size};

use self::recent::Recent;
pub(super) use self::recent::{check_exact_rows, check_paged_exact_rows};
use super::decode::{MOST_TOKENS, Tiling};
use super::problem::{Problem, dense_pair};
use crate::strided::blocks;
use crate::{Call, Place, Planner, Target};

/// A [`Problem`] whose caches are packed.
struct Packed<'p> {
    problem: &'p Problem,
    formats: [CacheFormat; 2],
    /// The codes in a row.
    padded: usize,
    /// `key_mean` and `key_scale`.
    centring: [Option<Place>; 2],
    recent: Option<Recent>,
}

// The decode kernel updates the exact rows of the sequences that it always takes, and `packed_keep` those of the others.
const _: () = assert!(SPARE_TOKENS == MOST_TOKENS);

/// How the decode kernel takes its work, and the head size that the flash kernels see.
pub(super) fn tiling(target: &Target, problem: &Problem, formats: [CacheFormat; 2]) -> Result<(Tiling, usize)> {
    let padded = padded_head_size(problem.head_size)?;
    Ok((decode::Choice::new(target, problem, formats, padded)?.tiling(target), padded))
}

/// Gives a step without tokens its present exact rows, if the node has any.
pub(super) fn pass_on_recent(planner: &mut Planner<'_>, problem: &Problem) -> Result<()> {
    Recent::new(planner, problem).map(drop)
}

/// Appends to the caches and attends to them.
pub(super) fn attend(planner: &mut Planner<'_>, problem: &Problem, formats: [CacheFormat; 2]) -> Result<()> {
    ensure!(!problem.borrowed, "the key has no tokens, but a packed cache cannot be borrowed from another node");
    ensure!(
        problem.paging.is_none() || problem.cache_rows >= decode::LONGEST_STRIP,
        "the block size is {}, but a packed cache needs at least {}",
        problem.cache_rows,
        decode::LONGEST_STRIP
    );
    blocks(problem.batch * problem.tokens * problem.settings.heads, 1)?;
    let shape = [problem.settings.kv_heads, problem.head_size];
    let centring = dense_pair(planner, problem.operands.centring, ["key_mean", "key_scale"], &shape)?;
    let (padded, fused) = (padded_head_size(problem.head_size)?, super::is_one_launch(planner, problem));
    let mut recent = Recent::new(planner, problem)?;
    if let Some(recent) = recent.as_mut().filter(|_| !fused) {
        let rows = problem.batch * problem.tokens * problem.settings.kv_heads;
        recent.fresh = Some(planner.scratch(DataType::F16, &[rows, 2 * padded]).address()?);
    }
    let packed = Packed { problem, formats, padded, centring, recent };
    // The flash kernels round differently, so the same bits need one kernel for any number of tokens.
    if problem.longest() > MOST_TOKENS && !planner.target.batch_invariant {
        prefill::plan(planner, &packed)?;
        // This comes last, as the flash kernels' way writes junk to the rows of the short sequences.
        problem.paging.map_or(Ok(()), |_| decode::plan(planner, &packed, false))?;
    } else {
        if !fused {
            packed.append(planner, None);
        }
        decode::plan(planner, &packed, fused)?;
    }
    packed.keep_recent(planner)
}

impl Packed<'_> {
    /// A kernel with the parameters of `format.cuh` and `recent.cuh`.
    fn kernel(&self, source: &'static str, name: &str) -> KernelSpec {
        let [keys, values] = self.formats.map(CacheFormat::bits);
        let kernel = self.problem.kernel(source, name).with("KEY_BITS", keys).with("VALUE_BITS", values);
        match self.recent {
            Some(recent) => kernel.with("RECENT", recent.tokens),
            None => kernel,
        }
    }

    /// A kernel with the parameters of `encode.cuh`.
    fn encoder(&self, source: &'static str, name: &str) -> KernelSpec {
        self.problem.with_head(self.kernel(source, name), true).with("CENTRED", u8::from(self.centring[0].is_some()))
    }

    /// Appends a `Problem`, `Projections`, `HeadConstants` and a `Centring`.
    fn append_inputs(&self, call: Call) -> Call {
        let call = self.problem.append_inputs(self.problem.append(call), self.problem.projections);
        call.nested("centring", |call| {
            call.reads_vectors("mean", self.centring[0]).reads_vectors("scale", self.centring[1])
        })
    }

    /// Encodes the step's keys and values, and rotates its queries if they have a place.
    fn append(&self, planner: &mut Planner<'_>, queries: Option<Place>) {
        const WARPS: usize = 4;
        let Problem { settings, batch, tokens, head_size, .. } = *self.problem;
        let all_heads = 2 * settings.kv_heads + queries.map_or(0, |_| settings.heads);
        let grid = [(batch * tokens * settings.kv_heads).div_ceil(WARPS), 1, 1];
        let call = Call::new(self.encoder("packed/append.cu", "packed_append"), grid, 32 * WARPS)
            .traffic(2 * settings.dtype.bytes(batch * tokens * all_heads * head_size));
        let fresh = self.recent.and_then(|recent| recent.fresh);
        let call = self.append_inputs(call).writes("queries", queries).writes_vectors("fresh", fresh);
        planner.launch(Call { releases_after_wait: true, ..call });
    }
}
