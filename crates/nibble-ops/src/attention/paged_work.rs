//! A ragged step's work lists, `kernels/attention/paged_work.cu`.

use anyhow::Result;
use nibble_device::KernelSpec;
use nibble_graph::DataType;
use nibble_graph::nodes::WorkLists;

use super::decode::{MOST_TOKENS, Tiling};
use super::problem::{Paging, Problem};
use crate::strided::blocks;
use crate::{Buffer, Call, Place, Planner, Tensor};

/// Of a `DecodeTask` and a `QueryRun`.
const TASK_BYTES: usize = 64;
const RUN_BYTES: usize = 32;

/// Makes the lists, or finds those of an earlier layer. `run_tokens` is what a block of the prefill kernel takes.
pub(super) fn with_lists(
    planner: &mut Planner<'_>,
    problem: &Problem,
    paging: Paging,
    shared: WorkLists,
    decode: Tiling,
    run_tokens: usize,
) -> Result<Paging> {
    let (settings, tokens) = (problem.settings, problem.tokens);
    let most_short = if decode.whole { paging.longest } else { paging.longest.min(MOST_TOKENS) };
    // Each sequence may end with a query tile, or a run, that is not full.
    let short_columns = tokens.min(paging.sequences * most_short) * settings.group();
    let query_tiles = settings.kv_heads * (short_columns / decode.columns + paging.sequences.min(tokens));
    let long_sequences = paging.sequences.min(tokens / (most_short + 1));
    let most_runs = if paging.longest > most_short { tokens / run_tokens + long_sequences } else { 0 };
    let runs_at = blocks(decode.blocks + query_tiles, 1)? * TASK_BYTES;
    let bytes = [runs_at + 2 * most_runs * RUN_BYTES];

    let numbers = [
        ("sequences", paging.sequences),
        ("kv_heads", settings.kv_heads),
        ("group", settings.group()),
        ("window", problem.window()),
        ("causal", settings.causal.into()),
        ("most_short", most_short),
        ("blocks", decode.blocks),
        ("columns", decode.columns),
        ("tile_keys", decode.tile_keys),
        ("chunk_tiles", decode.chunk_tiles),
        ("whole", decode.whole.into()),
        ("run_tokens", run_tokens),
        ("most_runs", most_runs),
    ];
    let purpose = numbers.map(|(_, number)| number as i64);
    let is_there = !shared.made_here && planner.known(shared.purpose)? == purpose;
    let tasks = if is_there {
        planner.input(shared.lists)?.address()?
    } else if shared.made_here {
        planner.set_output(shared.purpose, Tensor::known(DataType::I64, &[purpose.len()], purpose));
        planner.output(shared.lists, DataType::U8, &bytes).address()?
    } else {
        planner.scratch(DataType::U8, &bytes).address()?
    };
    let runs = tasks.advanced(DataType::U8, runs_at);
    if !is_there && tokens > 0 {
        let call = Call::new(KernelSpec::new("attention/paged_work.cu", "attention_paged_work"), [1, 1, 1], 512)
            .reads("spans", problem.spans)
            .reads("fault", Place::from(Buffer::Fault))
            .writes("tasks", tasks)
            .writes("runs", runs);
        planner.launch(numbers.into_iter().fold(call, |call, (name, number)| call.int(name, number)));
    }
    Ok(Paging { tasks: Some(tasks), runs: Some(runs), most_runs, ..paging })
}
