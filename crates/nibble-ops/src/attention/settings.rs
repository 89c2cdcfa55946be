//! GroupQueryAttention's input slots and attributes, and which of them are served.

use anyhow::{Context, Result, ensure};
use nibble_graph::packed::{self, CacheFormat};
use nibble_graph::schema::FLOATS;
use nibble_graph::{Attributes, DataType, Graph, INTERNAL_DOMAIN, Node};

use super::gated;
use super::quantized::Quantized;
use crate::rotary::Sections;

pub(super) mod slot {
    pub const QUERY: usize = 0;
    pub const KEY: usize = 1;
    pub const VALUE: usize = 2;
    pub const PAST_KEY: usize = 3;
    pub const PAST_VALUE: usize = 4;
    /// `seqlens_k`; after lowering, the spans.
    pub const LENGTHS: usize = 5;
    /// `total_sequence_length`; after lowering, the host's sizes, as `lengths.rs` lists them.
    pub const TOTAL: usize = 6;
    pub const COS: usize = 7;
    pub const SIN: usize = 8;
    pub const POSITIONS: usize = 9;
    pub const BIAS: usize = 10;
    pub const SINKS: usize = 11;
    pub const KEY_SCALE: usize = 12;
    pub const VALUE_SCALE: usize = 13;
    pub const Q_GAIN: usize = 14;
    pub const K_GAIN: usize = 15;
    pub const COUNT: usize = 16;
    /// PackedAttention's `key_mean` and `key_scale`.
    pub const KEY_MEAN: usize = 16;
    pub const KEY_SPREAD: usize = 17;
}

pub(super) const MOST_HEAD_SIZE: usize = 512;
/// The limit on tokens, cache rows and heads, which keeps the kernels' 32-bit arithmetic exact.
pub(super) const MOST: usize = 1 << 24;

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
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
    /// What output 3 holds: nothing (0), the scores (1) or the probabilities (2).
    pub qk_output: usize,
    pub rotary: bool,
    pub interleaved: bool,
    pub smooth_softmax: bool,
    pub norm_epsilon: f32,
    /// For a node in the form of `gated.rs`.
    pub gated: Option<Sections>,
    /// The formats of a PackedAttention's keys and values.
    pub packed: Option<[CacheFormat; 2]>,
    pub quantized: Option<Quantized>,
}

impl Settings {
    /// The error is the reason for declining the node.
    pub fn of(graph: &Graph<'_>, node: &Node<'_>) -> Result<Self> {
        let attributes = Attributes::of(node);
        let count = |name| -> Result<usize> {
            let value = attributes.required_int(name)?;
            ensure!((1..=i64::from(u16::MAX)).contains(&value), "{name} is {value}, but must be from 1 to 65535");
            Ok(value as usize)
        };
        let nonzero = |name| -> Result<Option<f32>> {
            let value = attributes.float(name, 0.0)?;
            ensure!(value.is_finite(), "{name} is {value}, but must be finite");
            Ok((value != 0.0).then_some(value))
        };
        let is_packed = node.op_type == packed::OP_TYPE
            || (node.domain == INTERNAL_DOMAIN && node.attributes.contains_key(packed::VERSION));
        let packed = is_packed.then(|| packed::read_formats(&attributes)).transpose()?;
        if packed.is_some() {
            packed::check_node(graph, node)?;
        }
        let qk_output = attributes.int("qk_output", 0)?;
        ensure!((0..=2).contains(&qk_output), "qk_output is {qk_output}, but must be 0, 1 or 2");
        ensure!((qk_output > 0) == node.output(3).is_some(), "qk_output and output_qk must be given together");
        let settings = Self {
            dtype: graph[node.input(slot::QUERY).context("the query is missing")?].dtype,
            heads: count("num_heads")?,
            kv_heads: count("kv_num_heads")?,
            scale: nonzero("scale")?,
            softcap: nonzero("softcap")?,
            window: usize::try_from(attributes.int("local_window_size", -1)?).ok(),
            sliding_cache: attributes.switch("sliding_window_cache", false)?,
            causal: attributes.switch("causal", true)?,
            has_bias: node.input(slot::BIAS).is_some(),
            qk_output: qk_output as usize,
            rotary: attributes.switch("do_rotary", false)?,
            interleaved: attributes.switch("rotary_interleaved", false)?,
            smooth_softmax: attributes.int("smooth_softmax", -1)? == 1,
            norm_epsilon: attributes.float("qk_norm_epsilon", 1e-6)?,
            gated: gated::read(node, &attributes)?,
            packed,
            quantized: Quantized::read(graph, node, &attributes)?,
        };
        ensure!(settings.softcap.is_none_or(|cap| cap > 0.0), "softcap must not be negative");
        ensure!(settings.causal || settings.window.is_none(), "causal=0 needs local_window_size=-1");
        if settings.sliding_cache {
            ensure!(settings.window > Some(0), "sliding_window_cache=1 needs a positive local_window_size");
            ensure!(node.input(slot::PAST_KEY).is_some(), "sliding_window_cache=1 needs past_key and past_value");
            ensure!(qk_output == 0, "sliding_window_cache=1 with qk_output is not supported");
        }
        attributes.finish()?;
        settings.check_inputs(graph, node)?;
        Ok(settings)
    }

    /// The caches' type, and the last axis of the keys' and of the values'.
    pub fn cache_row(&self, head_size: usize) -> Result<(DataType, [usize; 2])> {
        Ok(match (self.packed, self.quantized) {
            (Some([keys, values]), _) => (DataType::U8, [keys.row_bytes(head_size)?, values.row_bytes(head_size)?]),
            (_, Some(quantized)) => (quantized.dtype, [quantized.width(head_size); 2]),
            _ => (self.dtype, [head_size; 2]),
        })
    }

    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// Whether a tensor has a column for each position up to the total length.
    pub fn uses_total(&self) -> bool {
        self.has_bias || self.qk_output > 0
    }

    fn check_inputs(&self, graph: &Graph<'_>, node: &Node<'_>) -> Result<()> {
        use slot::*;
        let (dtype, has) = (self.dtype, |slot| node.input(slot).is_some());
        ensure!(FLOATS.contains(&dtype), "{dtype} is not supported");
        ensure!(self.heads.is_multiple_of(self.kv_heads), "num_heads must be a multiple of kv_num_heads");
        let count = if self.packed.is_some() { KEY_SPREAD + 1 } else { COUNT };
        ensure!(!(count..node.inputs.len()).any(has), "inputs after the first {count} are not supported");
        ensure!(has(LENGTHS) && has(TOTAL), "seqlens_k or total_sequence_length is missing");
        ensure!(!self.rotary || has(COS), "do_rotary=1 needs cos_cache and sin_cache");
        for (first, second) in [(KEY, VALUE), (PAST_KEY, PAST_VALUE), (COS, SIN), (Q_GAIN, K_GAIN)] {
            ensure!(has(first) == has(second), "inputs {first} and {second} must be given together");
        }
        let caches =
            if self.packed.is_some() { DataType::U8 } else { self.quantized.map_or(dtype, |codes| codes.dtype) };
        for slot in [PAST_KEY, PAST_VALUE] {
            let other = node.input(slot).map_or(caches, |id| graph[id].dtype);
            ensure!(other == caches, "input {slot} is {other}, but with a {dtype} query this cache must be {caches}");
        }
        for slot in [KEY, VALUE, COS, SIN, BIAS, SINKS, Q_GAIN, K_GAIN] {
            let other = node.input(slot).map_or(dtype, |id| graph[id].dtype);
            let is_table = self.gated.is_some() && matches!(slot, COS | SIN);
            ensure!(
                other == dtype || is_table,
                "input {slot} is {other} and the query {dtype}; they must be of one type"
            );
        }
        Ok(())
    }
}
