//! `Attention` on a cache, and `Lengths`, which checks a step's lengths once for all layers.

use anyhow::Result;

use super::{Operator, Pages, Sections, operands};
use crate::packed::CacheFormat;
use crate::{DataType, ValueId};

/// GroupQueryAttention or PackedAttention, behind the [`Lengths`] node that has checked its lengths; or PagedAttention,
/// behind a [`super::PagedLengths`].
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub settings: AttentionSettings,
    pub operands: AttentionOperands,
    /// [`Lengths::spans`] or [`super::TableCheck::spans`].
    pub spans: ValueId,
    /// [`Lengths::tokens`] or [`super::PagedLengths::tokens`].
    pub tokens: ValueId,
    pub cache: CacheView,
}

/// How a sequence's rows are found in the cache.
#[derive(Clone, Copy, Debug)]
pub enum CacheView {
    /// `total` is [`CacheLength::total`].
    Contiguous {
        total: ValueId,
    },
    Paged(Pages),
}

/// All of attention's operands but its lengths. A pair is of keys and values unless it says otherwise.
#[derive(Clone, Copy, Debug)]
pub struct AttentionOperands {
    /// It holds the keys and the values too, unless those are given.
    pub query: ValueId,
    pub key_value: Option<[ValueId; 2]>,
    pub past: Option<[ValueId; 2]>,
    /// The cosines and the sines.
    pub tables: Option<[ValueId; 2]>,
    pub positions: Option<ValueId>,
    pub bias: Option<ValueId>,
    pub sinks: Option<ValueId>,
    /// Of a [`QuantizedCache`].
    pub cache_scales: Option<[ValueId; 2]>,
    /// Of the query's norm and the key's.
    pub gains: Option<[ValueId; 2]>,
    /// PackedAttention's `key_mean` and `key_scale`.
    pub centring: Option<[ValueId; 2]>,
    pub recent: Option<RecentRows>,
    pub output: ValueId,
    pub present: [Option<ValueId>; 2],
    /// `output_qk`.
    pub scores: Option<ValueId>,
}

/// The 16-bit rows that a packed cache of version 2 has for a sequence's first and newest tokens.
#[derive(Clone, Copy, Debug)]
pub struct RecentRows {
    pub past: ValueId,
    pub present: ValueId,
    /// In a ragged step the rows are a pool. These are each sequence's slot to read, and those to write.
    pub slots: Option<ValueId>,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionSettings {
    pub dtype: DataType,
    pub heads: usize,
    pub kv_heads: usize,
    pub scale: Option<f32>,
    pub softcap: Option<f32>,
    /// Keys that a query sees, its own included.
    pub window: Option<usize>,
    /// The cache keeps only the newest tokens.
    pub sliding_cache: bool,
    pub causal: bool,
    pub has_bias: bool,
    pub scores: Option<ScoresOutput>,
    pub rotary: bool,
    pub interleaved: bool,
    pub smooth_softmax: bool,
    pub norm_epsilon: f32,
    /// For a hybrid's layer whose norms, rotations and output gate have moved into the node. The query then holds each
    /// head followed by its gate, the tables are in fp32, and the positions come from [`super::CheckPositions`].
    pub gated: Option<Sections>,
    /// The formats of a PackedAttention's keys and values.
    pub packed: Option<[CacheFormat; 2]>,
    /// How many of its newest tokens a query sees in the [`RecentRows`].
    pub recent: Option<usize>,
    pub quantized: Option<QuantizedCache>,
}

/// What `output_qk` holds. The numbers are those of the attribute `qk_output`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScoresOutput {
    BeforeSoftmax = 1,
    AfterSoftmax = 2,
}

/// GroupQueryAttention's own quantised cache.
#[derive(Clone, Copy, Debug)]
pub struct QuantizedCache {
    /// int8, fp8, or uint8 with two codes in each.
    pub dtype: DataType,
    /// Whether keys, and values, have a scale for each channel in place of one for all.
    pub per_channel: [bool; 2],
}

impl AttentionSettings {
    pub const MOST_HEAD_SIZE: usize = 512;

    /// The caches' type, and the last axis of the keys' and of the values'.
    pub fn cache_row(&self, head_size: usize) -> Result<(DataType, [usize; 2])> {
        Ok(match (self.packed, self.quantized) {
            (Some([keys, values]), _) => (DataType::U8, [keys.row_bytes(head_size)?, values.row_bytes(head_size)?]),
            (_, Some(QuantizedCache { dtype: DataType::U8, .. })) => (DataType::U8, [head_size / 2; 2]),
            (_, Some(quantized)) => (quantized.dtype, [head_size; 2]),
            _ => (self.dtype, [head_size; 2]),
        })
    }

    /// The query heads that share a KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// Whether a tensor has a column for each position up to the total length.
    pub fn uses_total(&self) -> bool {
        self.has_bias || self.scores.is_some()
    }

    /// Whether it is causal attention in 16 bits with a positive scale, and with neither a bias nor `output_qk`.
    pub fn is_ordinary(&self) -> bool {
        self.dtype.is_half() && self.causal && !self.uses_total() && self.scale.is_none_or(|scale| scale > 0.0)
    }
}

impl Operator for Attention {
    fn op_type(&self) -> &'static str {
        "Attention"
    }

    fn inputs(&self) -> Vec<Option<ValueId>> {
        let all = &self.operands;
        let mut inputs = operands![all.query, self.spans, self.tokens, all.positions, all.bias, all.sinks];
        match self.cache {
            CacheView::Contiguous { total } => inputs.push(Some(total)),
            CacheView::Paged(Pages { block_table, slots, longest, work, .. }) => {
                inputs.extend([block_table, slots, longest].map(Some));
                inputs.extend([work.lists, work.purpose].map(|id| (!work.made_here).then_some(id)));
            }
        }
        let pairs = [all.key_value, all.past, all.tables, all.cache_scales, all.gains, all.centring];
        inputs.extend(pairs.into_iter().flatten().flatten().map(Some));
        inputs.extend(all.recent.into_iter().flat_map(|recent| [Some(recent.past), recent.slots]));
        inputs
    }

    fn outputs(&self) -> Vec<Option<ValueId>> {
        let AttentionOperands { output, present: [keys, values], scores, .. } = self.operands;
        let mut outputs = operands![output, keys, values, scores];
        if let CacheView::Paged(Pages { work, .. }) = self.cache {
            outputs.extend([work.lists, work.purpose].map(|id| work.made_here.then_some(id)));
        }
        outputs.extend(self.operands.recent.map(|recent| Some(recent.present)));
        outputs
    }
}

/// Checks `seqlens_k` and the positions on the device, before any cache changes, for all the attention nodes that share
/// them. Their launches read its result, and so stay the same while the sequences grow.
#[derive(Clone, Debug)]
pub struct Lengths {
    /// `seqlens_k`: each sequence's length less one.
    pub last_rows: ValueId,
    /// `total_sequence_length`.
    pub total: ValueId,
    pub positions: Option<ValueId>,
    /// Any tensor of shape `[batch, tokens, _]`. Its contents are not read.
    pub step: ValueId,
    /// One for each attention node.
    pub caches: Vec<CacheLength>,
    /// An output: `[batch, 2]`, each sequence's past length and new length.
    pub spans: ValueId,
    /// An output that the host knows: how many tokens each sequence was checked for.
    pub tokens: ValueId,
}

/// What [`Lengths`] knows of one attention node.
#[derive(Clone, Copy, Debug)]
pub struct CacheLength {
    /// Of these two only the shapes are read, unless there are `exact_keys`.
    pub past_keys: Option<ValueId>,
    pub rotary_table: Option<ValueId>,
    pub exact_keys: Option<ExactKeys>,
    /// As in [`AttentionSettings`].
    pub sliding_cache: bool,
    pub uses_total: bool,
    /// An output that the host knows: `total_sequence_length`, or a length that means the same to this node and changes
    /// less often. A node is planned again whenever an input changes, and the real length does so at every step.
    pub total: ValueId,
}

/// What shows whether a sequence has gone back further than its [`RecentRows`] allow.
#[derive(Clone, Copy, Debug)]
pub struct ExactKeys {
    /// [`RecentRows::past`].
    pub rows: ValueId,
    /// [`AttentionSettings::recent`].
    pub tokens: usize,
    /// Of the packed keys.
    pub format: CacheFormat,
}

impl ExactKeys {
    /// Those of an attention node, if it has exact rows.
    pub fn of(settings: &AttentionSettings, operands: &AttentionOperands) -> Option<Self> {
        Some(Self { rows: operands.recent?.past, tokens: settings.recent?, format: settings.packed?[0] })
    }
}

impl Operator for Lengths {
    fn op_type(&self) -> &'static str {
        "Lengths"
    }

    fn inputs(&self) -> Vec<Option<ValueId>> {
        let mut inputs = operands![self.last_rows, self.total, self.positions, self.step];
        inputs.extend(self.caches.iter().flat_map(|cache| [cache.past_keys, cache.rotary_table]));
        inputs.extend(self.caches.iter().filter_map(|cache| cache.exact_keys).map(|exact| Some(exact.rows)));
        inputs
    }

    fn outputs(&self) -> Vec<Option<ValueId>> {
        let mut outputs = operands![self.spans, self.tokens];
        outputs.extend(self.caches.iter().map(|cache| Some(cache.total)));
        outputs
    }
}
