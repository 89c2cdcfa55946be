//! What attention on a paged cache adds: `PagedLengths`, which checks a ragged step once for all layers, and [`Pages`].

use super::{ExactKeys, Operator, operands};
use crate::ValueId;

/// The order of a paged cache's axes. A row is one head of one token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockLayout {
    /// `[blocks, KV heads, block size, row]`, in Nibble's operator.
    HeadMajor,
    /// `[blocks, block size, KV heads, row]`, in ONNX Runtime's.
    TokenMajor,
}

impl BlockLayout {
    /// The axis that counts the tokens of a block.
    pub fn token_axis(self) -> usize {
        if self == Self::HeadMajor { 2 } else { 1 }
    }
}

/// The inputs of PagedAttention that describe a step, and which layers usually share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PagedInputs {
    /// `cumulative_sequence_length`.
    pub offsets: ValueId,
    /// `past_seqlens`.
    pub past_lengths: ValueId,
    pub block_table: ValueId,
    pub slot_mapping: Option<ValueId>,
    /// `attention_metadata`, which the host reads.
    pub metadata: Option<ValueId>,
    pub positions: Option<ValueId>,
    /// [`super::RecentRows::slots`].
    pub recent_slots: Option<ValueId>,
}

/// How an [`super::Attention`] finds the rows of its paged cache.
#[derive(Clone, Copy, Debug)]
pub struct Pages {
    pub layout: BlockLayout,
    pub block_table: ValueId,
    pub has_slot_mapping: bool,
    /// As in [`TableCheck`].
    pub slots: ValueId,
    pub longest: ValueId,
    pub work: WorkLists,
}

/// Which block of a launch takes which keys. The first of the layers that are alike makes the lists for all of them.
#[derive(Clone, Copy, Debug)]
pub struct WorkLists {
    pub lists: ValueId,
    /// Known to the host: all that the lists were made for. A layer that needs anything else makes its own.
    pub purpose: ValueId,
    /// Whether the two are this node's outputs, or its inputs.
    pub made_here: bool,
}

/// Checks a ragged step's lengths and block tables on the device, before any cache changes.
#[derive(Clone, Debug)]
pub struct PagedLengths {
    /// Any tensor with a row for each token, in however many axes. Its contents are not read.
    pub step: ValueId,
    pub tables: Vec<TableCheck>,
    /// An output that the host knows: how many tokens the step was checked for, padding included.
    pub tokens: ValueId,
}

/// One block table, and the layers that read it.
#[derive(Clone, Debug)]
pub struct TableCheck {
    pub inputs: PagedInputs,
    pub caches: Vec<PagedCache>,
    /// An output: `[sequences + 1, 4]`, the `RaggedSpan`s of `kernels/attention/span.cuh`.
    pub spans: ValueId,
    /// An output: `[tokens, 2]`, its `TokenSlot`s.
    pub slots: ValueId,
    /// An output that the host knows: the most tokens that a sequence may have, rounded up so that it seldom changes.
    pub longest: ValueId,
}

/// What [`PagedLengths`] knows of one attention node.
#[derive(Clone, Copy, Debug)]
pub struct PagedCache {
    /// Of these two only the shapes are read, unless there are `exact_keys`.
    pub keys: ValueId,
    pub rotary_table: Option<ValueId>,
    pub exact_keys: Option<ExactKeys>,
    pub layout: BlockLayout,
    pub window: Option<usize>,
}

impl PagedCache {
    pub fn values(&self) -> [Option<ValueId>; 3] {
        [Some(self.keys), self.exact_keys.map(|exact| exact.rows), self.rotary_table]
    }
}

impl PagedInputs {
    pub fn values(&self) -> Vec<Option<ValueId>> {
        let Self { offsets, past_lengths, block_table, slot_mapping, metadata, positions, recent_slots } = *self;
        operands![offsets, past_lengths, block_table, slot_mapping, metadata, positions, recent_slots]
    }
}

impl Operator for PagedLengths {
    fn op_type(&self) -> &'static str {
        "PagedLengths"
    }

    fn inputs(&self) -> Vec<Option<ValueId>> {
        let mut inputs = operands![self.step];
        for table in &self.tables {
            inputs.extend(table.inputs.values());
            inputs.extend(table.caches.iter().flat_map(PagedCache::values));
        }
        inputs
    }

    fn outputs(&self) -> Vec<Option<ValueId>> {
        let of_tables = self.tables.iter().flat_map(|table| [table.spans, table.slots, table.longest]);
        of_tables.chain([self.tokens]).map(Some).collect()
    }
}
