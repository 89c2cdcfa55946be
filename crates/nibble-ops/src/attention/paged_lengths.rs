//! The typed node `PagedLengths`, `kernels/attention/paged_lengths.cu`.

use anyhow::{Result, bail, ensure};
use nibble_device::KernelSpec;
use nibble_graph::nodes::{PagedLengths, TableCheck};
use nibble_graph::{DataType, Node};

use super::decode::MOST_TOKENS;
use super::lengths::{MOST, scalar};
use super::packed::check_paged_exact_rows;
use crate::{Call, Op, Planner};

/// A run of the kernels' tiles must not leave its block.
const LEAST_BLOCK_SIZE: usize = 16;

struct PagedLengthsOp {
    node: PagedLengths,
    needs_known: Vec<usize>,
}

pub(crate) fn parse_paged_lengths(node: &Node<'_>, lengths: &PagedLengths) -> Box<dyn Op> {
    let needs_known = node.input_slots(lengths.tables.iter().filter_map(|table| table.inputs.metadata));
    Box::new(PagedLengthsOp { node: lengths.clone(), needs_known })
}

impl Op for PagedLengthsOp {
    fn needs_known(&self) -> &[usize] {
        &self.needs_known
    }

    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let step = planner.input(self.node.step)?;
        let tokens: usize = step.shape.iter().rev().skip(1).product();
        ensure!(tokens <= MOST, "the step has {tokens} tokens, and the limit is {MOST}");
        planner.set_output(self.node.tokens, scalar(tokens));
        self.node.tables.iter().try_for_each(|table| check(planner, table, tokens))
    }
}

/// The value of [`TableCheck::longest`]: 1, the most that the decode kernel takes, or the step's tokens.
fn longest(planner: &Planner<'_>, table: &TableCheck, tokens: usize) -> Result<usize> {
    let bound = match planner.optional(table.inputs.metadata) {
        None => 0,
        Some(metadata) => match metadata.known.as_deref() {
            Some(&[bound, _] | &[bound, _, _]) => bound,
            _ => bail!("attention_metadata has shape {:?}, but must have 2 or 3 numbers", metadata.shape),
        },
    };
    ensure!(bound >= 0, "attention_metadata bounds a sequence's tokens by {bound}, which is negative");
    let bound = if bound == 0 { tokens } else { tokens.min(bound as usize) };
    Ok([1, MOST_TOKENS].into_iter().find(|&class| bound <= class).unwrap_or(tokens))
}

/// What all the layers that read one table can take.
struct Limits {
    blocks: usize,
    block_size: usize,
    table_rows: usize,
    window: usize,
    /// The slots of exact rows.
    recent_pool: usize,
}

fn limits(planner: &Planner<'_>, table: &TableCheck) -> Result<Limits> {
    let most = i32::MAX as usize;
    let mut limits = Limits { blocks: most, block_size: 0, table_rows: most, window: 0, recent_pool: most };
    for cache in &table.caches {
        let shape = &planner.input(cache.keys)?.shape;
        ensure!(shape.len() == 4 && shape[0] > 0, "key_cache has shape {shape:?}, but must have 4 axes and a block");
        let (blocks, size) = (shape[0], shape[cache.layout.token_axis()]);
        ensure!(
            size.is_power_of_two() && size >= LEAST_BLOCK_SIZE,
            "key_cache has shape {shape:?}, but its block size of {size} must be a power of two from {LEAST_BLOCK_SIZE}"
        );
        ensure!(
            blocks * size <= most,
            "key_cache has {blocks} blocks of {size} tokens, and the limit is {most} tokens"
        );
        let earlier = std::mem::replace(&mut limits.block_size, size);
        ensure!([0, size].contains(&earlier), "caches with blocks of {earlier} and {size} tokens share a block_table");
        let table_rows = planner.optional(cache.rotary_table).and_then(|cos| cos.shape.first().copied());
        let exact_rows = planner.optional(cache.exact_keys.map(|exact| exact.rows));
        let recent_pool = exact_rows.and_then(|pool| pool.shape.first().copied());
        limits.recent_pool = limits.recent_pool.min(recent_pool.unwrap_or(most));
        limits.blocks = limits.blocks.min(blocks);
        limits.table_rows = limits.table_rows.min(table_rows.unwrap_or(most));
        limits.window = limits.window.max(cache.window.unwrap_or(most).min(most));
    }
    Ok(limits)
}

fn check(planner: &mut Planner<'_>, table: &TableCheck, tokens: usize) -> Result<()> {
    let (inputs, longest) = (table.inputs, longest(planner, table, tokens)?);
    let block_table = planner.input(inputs.block_table)?;
    let &[sequences, columns] = &block_table.shape[..] else {
        bail!("block_table has shape {:?}, but must be [sequences, blocks]", block_table.shape);
    };
    let Limits { blocks, block_size, table_rows, window, recent_pool } = limits(planner, table)?;
    ensure!(
        sequences <= MOST && columns * block_size <= MOST,
        "block_table has {sequences} sequences of {} tokens, and the limit for each number is {MOST}",
        columns * block_size
    );
    let slot_columns = match planner.optional(inputs.recent_slots).map(|slots| &slots.shape[..]) {
        None => 0,
        Some(&[rows, columns]) if rows == sequences && columns >= 2 => columns,
        Some(shape) => bail!("recent_slots has shape {shape:?}, but must be [{sequences}, 2 or more]"),
    };
    let mut vector = |id, name, count: usize| {
        let tensor = planner.optional(id);
        if let Some(tensor) = tensor.filter(|tensor| tensor.count() != count) {
            bail!(
                "{name} has shape {:?}, but a step of {sequences} sequences and {tokens} tokens needs {count} numbers",
                tensor.shape
            );
        }
        planner.contiguous_place(tensor)
    };
    let offsets = vector(Some(inputs.offsets), "cumulative_sequence_length", sequences + 1)?;
    let past_lengths = vector(Some(inputs.past_lengths), "past_seqlens", sequences)?;
    let slot_mapping = vector(inputs.slot_mapping, "slot_mapping", tokens)?;
    let positions = vector(inputs.positions, "position_ids", tokens)?;
    let recent_slots = planner.contiguous_place(planner.optional(inputs.recent_slots))?;
    let block_table = planner.contiguous_place(block_table)?;

    planner.set_output(table.longest, scalar(longest));
    let spans = planner.output(table.spans, DataType::I32, &[sequences + 1, 4]);
    let slots = planner.output(table.slots, DataType::I32, &[tokens, 2]);
    let kernel = KernelSpec::new("attention/paged_lengths.cu", "attention_paged_lengths");
    planner.launch(
        Call::new(kernel, [if tokens > 0 { sequences + 1 } else { 0 }, 1, 1], 256)
            .reads("offsets", offsets)
            .reads("past_lengths", past_lengths)
            .reads("table", block_table)
            .reads("slot_mapping", slot_mapping)
            .reads("positions", positions)
            .reads("recent_slots", recent_slots)
            .writes("spans", spans.place)
            .writes("slots", slots.place)
            .check("not_from_zero", "cumulative_sequence_length begins with {value}, but must begin with {limit}")
            .check("falling", "cumulative_sequence_length falls to {value}, below {limit}")
            .check("beyond_tokens", "cumulative_sequence_length reaches {value}, but the step has {limit} tokens")
            .check("too_many", "a sequence has {value} tokens, but attention_metadata allows {limit} at most")
            .check("negative_past", "past_seqlens has {value}, but must be at least {limit}")
            .check("too_long", "a sequence's length is {value}, but a row of block_table holds {limit} tokens")
            .check("bad_block", "block_table gives a sequence block {value}, but the cache has {limit} blocks")
            .check("bad_slot", "slot_mapping has {value}, but the cache has {limit} slots")
            .check("beyond_table", "position {value} is outside the rotary table of {limit} rows")
            .check("bad_recent_slot", "recent_slots has {value}, but past_recent has {limit} slots")
            .int("sequences", sequences)
            .int("tokens", tokens)
            .int("columns", columns)
            .int("block_shift", block_size.ilog2() as usize)
            .int("longest", longest)
            .int("blocks", blocks)
            .int("table_rows", table_rows)
            .int("window", window)
            .int("slot_columns", slot_columns)
            .int("recent_pool", recent_pool),
    );
    if sequences * tokens > 0 { check_paged_exact_rows(planner, table, &spans) } else { Ok(()) }
}
