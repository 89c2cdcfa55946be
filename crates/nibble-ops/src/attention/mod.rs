//! GroupQueryAttention.

mod decode;
mod lengths;
mod lower;
mod prefill;
mod problem;
mod settings;

use anyhow::Result;
use nibble_device::KernelSpec;
use nibble_graph::{Graph, Node};

pub(crate) use self::lengths::parse_lengths;
pub(crate) use self::lower::lower;
use self::problem::{Problem, Rows, dense};
use self::settings::{Settings, slot};
use crate::strided::blocks;
use crate::{Call, Op, Planner};

/// Tiles in a chunk of keys under `batch_invariant`.
const CHUNK_TILES: usize = 4;

struct Attention(Settings);

/// Takes the model's GroupQueryAttention, to tell whether it can be claimed, and the internal node made of it.
pub(crate) fn parse(graph: &Graph<'_>, node: &Node<'_>) -> Result<Box<dyn Op>> {
    Ok(Box::new(Attention(Settings::of(graph, node)?)))
}

impl Op for Attention {
    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let problem = Problem::new(planner, self.0)?;
        copy_past(planner, &problem)?;
        if problem.batch * problem.tokens == 0 {
            return Ok(());
        }
        if !decode::serves(&problem) {
            let (queries, _) = prepare(planner, &problem)?;
            return prefill::plan(planner, &problem, queries);
        }
        let fused = planner.target.fusion && problem.tokens == 1;
        let prepared = if fused { None } else { Some(prepare(planner, &problem)?) };
        decode::plan(planner, &problem, prepared);
        Ok(())
    }
}

/// Fills the present caches from the past ones, unless they turn out to share their memory.
fn copy_past(planner: &mut Planner<'_>, problem: &Problem) -> Result<()> {
    let (kv_heads, vectors) = (problem.settings.kv_heads, problem.head_size / 8);
    let past_rows = planner.optional(slot::PAST_KEY).and_then(|past| past.shape.get(2).copied()).unwrap_or(0);
    let heads = blocks(problem.batch * kv_heads, 1)?;
    let grid = [heads, (4 * planner.target.multiprocessors).div_ceil(heads.max(1)), 1];
    let pasts = [(slot::PAST_KEY, "past_key"), (slot::PAST_VALUE, "past_value")];
    for ((slot, name), present) in pasts.into_iter().zip(problem.caches) {
        let past = dense(planner, slot, name, &[problem.batch, kv_heads, past_rows, problem.head_size])?;
        let past = past.filter(|_| past_rows > 0);
        let mut call = Call::new(KernelSpec::new("attention/copy_past.cu", "attention_copy_past"), grid, 256)
            .traffic(heads * (past_rows + problem.cache_rows) * vectors * 16)
            .reads_vectors(past)
            .writes_vectors(present)
            .long(past_rows * vectors)
            .long(problem.cache_rows * vectors);
        call.unless_same = past.map(|past| (past, present));
        planner.launch(call);
    }
    Ok(())
}

/// Appends this step's keys and values to the cache, and returns the normalised and rotated queries.
fn prepare(planner: &mut Planner<'_>, problem: &Problem) -> Result<Rows> {
    const BLOCK_HEADS: usize = 24;
    let Settings { dtype, heads, kv_heads, .. } = problem.settings;
    let (rows, width) = (problem.batch * problem.tokens, heads * problem.head_size);
    let queries = planner.scratch(dtype, &[rows, width]).address()?;
    let kernel = problem.with_head(problem.kernel("attention/prepare.cu", "attention_prepare"), true);
    let call = Call::new(kernel, [rows, (heads + 2 * kv_heads).div_ceil(BLOCK_HEADS), 1], 128)
        .traffic(4 * rows * (heads + 2 * kv_heads) * problem.head_size);
    planner.launch(problem.append_inputs(problem.append(call), problem.projections).writes(queries));
    Ok((queries, width))
}
