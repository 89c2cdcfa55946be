//! GroupQueryAttention, PackedAttention, which keeps its cache compressed, and PagedAttention.

mod bias;
mod decode;
mod gated;
mod general;
mod lengths;
mod packed;
mod paged_lengths;
mod paged_work;
mod prefill;
mod problem;
mod quantized;
mod window;

use anyhow::Result;
use nibble_device::KernelSpec;
use nibble_graph::nodes::{Attention, AttentionSettings, CacheView};

use self::bias::Bias;
use self::decode::Tiling;
pub(crate) use self::lengths::parse_lengths;
pub(crate) use self::paged_lengths::parse_paged_lengths;
use self::problem::{Problem, Rows};
use crate::strided::blocks;
use crate::{Call, Op, Place, Planner};

/// Tiles in a chunk of keys under `batch_invariant`.
const CHUNK_TILES: usize = 4;

impl Op for Attention {
    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let mut problem = Problem::new(planner, self)?;
        if let (CacheView::Paged(pages), Some(paging)) = (self.cache, problem.paging) {
            let (tiling, flash_head_size) = match self.settings.packed {
                Some(formats) => packed::tiling(planner.target, &problem, formats)?,
                None => (Tiling::of_floats(planner.target, &problem), problem.head_size),
            };
            let run_tokens = prefill::run_tokens(planner.target, &problem, flash_head_size);
            problem.paging = Some(paged_work::with_lists(planner, &problem, paging, pages.work, tiling, run_tokens)?);
        }
        problem.bias = Bias::new(planner, &problem)?;
        let has_tokens = problem.batch * problem.tokens > 0;
        if let Some(past) = problem.past.filter(|_| problem.evicts && has_tokens) {
            return window::plan(planner, &problem, past);
        }
        copy_past(planner, &problem)?;
        if !has_tokens {
            packed::pass_on_recent(planner, &problem)?;
            return Ok(());
        }
        attend(planner, &problem, problem.spans)?;
        if self.settings.gated.is_some() && !is_one_launch(planner, &problem) {
            gated::apply_gates(planner, &problem)?;
        }
        Ok(())
    }
}

/// Whether the decode kernel prepares its token too, and applies any gates.
fn is_one_launch(planner: &Planner<'_>, problem: &Problem) -> bool {
    problem.longest() == 1 && can_prepare_inside(planner, problem)
}

fn can_prepare_inside(planner: &Planner<'_>, problem: &Problem) -> bool {
    let has_slot_mapping = problem.paging.is_some_and(|paging| paging.has_slot_mapping);
    planner.target.fusion && !problem.borrowed && !has_slot_mapping && only_decodes(problem)
}

/// Whether the decode kernel does all the attending, on the cache as it is.
fn only_decodes(problem: &Problem) -> bool {
    decode::serves(problem) && problem.takes_tensor_cores() && !quantized::is_opaque(problem)
}

/// Appends to the caches and attends to them. `absolute` holds the spans in positions.
fn attend(planner: &mut Planner<'_>, problem: &Problem, absolute: Place) -> Result<()> {
    if let Some(formats) = problem.settings.packed {
        return packed::attend(planner, problem, formats);
    }
    if problem.settings.quantized.is_some() && !only_decodes(problem) {
        return quantized::attend(planner, problem, absolute);
    }
    if is_one_launch(planner, problem) {
        decode::plan(planner, problem, None);
        planner.offer(|planner| decode::phase(planner, problem, 1));
        return Ok(());
    }
    if prefill::can_prepare_queries(planner.target, problem) {
        append(planner, problem, None);
        return prefill::plan_with_queries(planner, problem);
    }
    let queries = prepare(planner, problem)?;
    attend_prepared(planner, problem, queries, absolute)?;
    if can_prepare_inside(planner, problem) && problem.settings.gated.is_none() {
        planner.offer(|planner| decode::phase(planner, problem, 2));
    }
    Ok(())
}

/// Attends to complete caches. In a ragged step each kernel takes the sequences that its work list gives it.
fn attend_prepared(planner: &mut Planner<'_>, problem: &Problem, queries: Rows, absolute: Place) -> Result<()> {
    if !problem.takes_tensor_cores() {
        return general::plan(planner, problem, queries.0, absolute);
    }
    if !decode::serves(problem) {
        prefill::plan(planner, problem, queries.0)?;
    }
    if decode::serves(problem) || problem.paging.is_some() {
        decode::plan(planner, problem, Some(queries));
    }
    Ok(())
}

/// Fills the present caches from the past ones, unless they turn out to share their memory.
fn copy_past(planner: &mut Planner<'_>, problem: &Problem) -> Result<()> {
    let (past_rows, (unit, units)) = (problem.past_rows, problem.row_units());
    let heads = blocks(problem.cache_heads(), 1)?;
    let grid = [heads, (4 * planner.target.multiprocessors).div_ceil(heads.max(1)), 1];
    for (index, present) in problem.caches.into_iter().enumerate() {
        let past = problem.past.map(|past| past[index]);
        let call = copy_heads(grid, past, present, [past_rows, problem.cache_rows], (unit, units[index]));
        planner.launch(call.traffic(heads * (past_rows + problem.cache_rows) * problem.row_bytes[index]));
    }
    Ok(())
}

/// Copies `grid[0]` heads from the past to the present. A row is `units` values of the kernel's type `unit`.
fn copy_heads(
    grid: [usize; 3],
    past: Option<Place>,
    present: Place,
    [past_rows, present_rows]: [usize; 2],
    (unit, units): (&'static str, usize),
) -> Call {
    let kernel = KernelSpec::new("attention/copy_past.cu", "attention_copy_past").with("UNIT", unit);
    let mut call = Call::new(kernel, grid, 256)
        .reads_vectors("past", past)
        .writes_vectors("present", present)
        .long("past_size", past_rows * units)
        .long("present_size", present_rows * units);
    // With more rows in the present, every head but the first starts elsewhere.
    if past_rows == present_rows || grid[0] == 1 {
        call.unless_same = past.map(|past| (past, present));
    }
    call
}

/// Appends this step's keys and values to the cache, and returns the normalised and rotated queries.
fn prepare(planner: &mut Planner<'_>, problem: &Problem) -> Result<Rows> {
    let width = problem.settings.heads * problem.head_size;
    let queries = planner.scratch(problem.settings.dtype, &[problem.batch * problem.tokens, width]).address()?;
    append(planner, problem, Some(queries));
    Ok((queries, width))
}

/// The launch of that. Without `queries` it leaves them to the next.
fn append(planner: &mut Planner<'_>, problem: &Problem, queries: Option<Place>) {
    let AttentionSettings { dtype, heads, kv_heads, .. } = problem.settings;
    let rows = problem.batch * problem.tokens;
    let all_heads = queries.map_or(0, |_| heads) + if problem.borrowed { 0 } else { 2 * kv_heads };
    let is_usual = dtype.is_half() && !problem.borrowed;
    let (kernel, block_heads) = if is_usual {
        (problem.kernel("attention/prepare.cu", "attention_prepare"), 24)
    } else {
        let kernel = problem.kernel("attention/prepare_general.cu", "attention_prepare_general");
        (kernel.with("APPEND", u8::from(!problem.borrowed)), 4)
    };
    let call = Call::new(problem.with_head(kernel, true), [rows, all_heads.div_ceil(block_heads), 1], 128)
        .traffic(2 * dtype.bytes(rows * all_heads * problem.head_size));
    let call = problem.append_inputs(problem.append(call), problem.projections);
    planner.launch(if is_usual { problem.append_scales(call) } else { call }.writes("queries", queries));
}
