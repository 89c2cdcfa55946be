//! A cache that has begun to evict (`sliding_window_cache=1`), by way of `kernels/attention/window.cu`.
//!
//! Masks depend only on distances, so the attention kernels run unchanged on spans counted from the oldest row.

use anyhow::Result;
use nibble_device::KernelSpec;
use nibble_graph::DataType;

use super::problem::Problem;
use super::{CHUNK_TILES, attend, copy_past, general};
use crate::strided::blocks;
use crate::{Buffer, Call, Place, Planner};

const THREADS: usize = 512;

/// Keys and values, and the rows that each head has.
type Cache = ([Place; 2], usize);

pub(super) fn plan(planner: &mut Planner<'_>, problem: &Problem, past: [Place; 2]) -> Result<()> {
    let Problem { settings, batch, tokens, row_bytes, cache_rows: capacity, .. } = *problem;
    let invariant = planner.target.batch_invariant;
    // Tiles and chunks lie at fixed rows, so the same bits need them at fixed positions.
    let alignment = if invariant { (CHUNK_TILES * problem.tile_keys()).max(general::TILE_KEYS) } else { 1 };
    let mut relative = Problem { spans: planner.scratch(DataType::I32, &[batch, 2]).address()?, ..*problem };
    let mut positions = None;
    if settings.rotary && problem.positions().is_none() {
        positions = planner.scratch(DataType::I64, &[batch, tokens]).place;
        *relative.positions_mut() = positions;
    }

    let (heads, (unit, units), spans) = (blocks(batch * settings.kv_heads, 1)?, problem.row_units(), relative.spans);
    let copying_blocks = planner.target.multiprocessors.div_ceil(heads);
    let call = |kind: &str, blocks_a_head, (from, from_rows): Cache, (to, to_rows): Cache| {
        let name = format!("attention_window_{}", kind.to_lowercase());
        let call = Call::new(
            KernelSpec::new("attention/window.cu", name).with("UNIT", unit).with("MOVE", kind),
            [heads, blocks_a_head, 2],
            THREADS,
        );
        let call = to.into_iter().fold(from.into_iter().fold(call, Call::reads_vectors), Call::writes_vectors);
        let call = call.reads(problem.spans).reads(Place::from(Buffer::Fault)).writes(spans).writes(positions);
        let window = settings.window.unwrap_or(capacity);
        let sizes = [settings.kv_heads, tokens, from_rows, to_rows, capacity, window, alignment];
        units
            .into_iter()
            .chain(sizes)
            .fold(call, Call::int)
            .traffic(2 * heads * capacity * (row_bytes[0] + row_bytes[1]))
    };

    let present = (problem.caches, capacity);
    if tokens == 1 && !invariant {
        copy_past(planner, problem)?;
        planner.launch(call("Shift", units[0].max(units[1]).div_ceil(2), present, present));
        return attend(planner, &relative, problem.spans);
    }
    relative.cache_rows = alignment - 1 + capacity + tokens;
    for (cache, bytes) in relative.caches.iter_mut().zip(row_bytes) {
        *cache = planner.scratch(DataType::U8, &[heads, relative.cache_rows, bytes]).address()?;
    }
    let staged = (relative.caches, relative.cache_rows);
    planner.launch(call("Stage", copying_blocks, (past, capacity), staged));
    attend(planner, &relative, problem.spans)?;
    planner.launch(call("Unstage", copying_blocks, staged, present));
    Ok(())
}
