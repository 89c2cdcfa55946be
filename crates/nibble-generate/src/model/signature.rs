//! What a decoder takes and gives. The graph is trusted wherever it says something, and the configuration elsewhere.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use nibble_graph::schema::attention::slot;
use nibble_graph::{Attribute, DataType, Graph, MICROSOFT_DOMAIN, NIBBLE_DOMAIN, Node, Value, ValueId, packed};
use nibble_onnx::routing;

use super::embedding::Embedding;
use super::port::{Port, dimension, integer_port, port, rank};
use crate::config::Config;

/// An evicting cache gets this many rows beyond its window, and so moves the window only once in as many steps.
pub const ROWS_BEYOND_WINDOW: usize = 128;

/// What the plugin asks of the address of a bound tensor.
const BOUND_ALIGNMENT: usize = 16;

/// A tensor that one step hands to the next.
#[derive(Clone, Debug)]
pub struct State {
    pub past: Port,
    pub present: String,
    kind: StateKind,
}

#[derive(Clone, Debug)]
enum StateKind {
    /// Keys or values, in rows of `row` elements: a head's channels, or its bytes if the cache is packed. Attention
    /// reads the last `window` rows, and an `evicting` cache holds no others.
    Cache { heads: usize, row: usize, window: Option<usize>, evicting: bool },
    /// A recurrence's state, with its dimensions after the batch.
    Recurrent(Vec<usize>),
    /// The exact rows of a packed cache, likewise. They too belong to a sequence and do not grow with it, but need no
    /// zeros at the start, and survive a step back of a [few tokens](packed::SPARE_TOKENS).
    Recent(Vec<usize>),
}

#[derive(Clone, Debug)]
pub struct Signature {
    /// The decoder's input or, if it takes only embedded tokens, the embedding's.
    pub ids: Port,
    pub takes_ids: bool,
    pub mask: Option<Port>,
    /// With the dimensions ahead of `[batch, tokens]`: multimodal rotary takes three planes of positions.
    pub positions: Option<(Port, Vec<usize>)>,
    pub logits: Port,
    pub logits_width: usize,
    /// Whether there are logits for the last token only.
    pub pruned: bool,
    /// The input `num_logits_to_keep`, with its shape: how many of a step's last tokens get logits.
    pub kept_logits: Option<(Port, Vec<usize>)>,
    /// If the graph [shows its routes](super::Model::showing_routes), how many scores a token has.
    pub router_scores: Option<usize>,
    pub states: Vec<State>,
    /// Whether the graph joins new keys to the past itself, so that a cache is as long as its sequences, and its
    /// present needs another buffer.
    pub grows: bool,
    /// Whether the mask must end with the longest sequence.
    pub needs_exact_mask: bool,
    /// Whether the graph may take a token's column for its position, so that all sequences must be equally long.
    needs_even_rows: bool,
    /// Whether the graph branches, as LongRoPE does when it picks its tables by the mask's width.
    pub branches: bool,
    /// The widest mask for which LongRoPE takes its short tables.
    pub rotary_switch: Option<usize>,
    /// Whether attention is an operator that only Nibble has.
    pub packed: bool,
    /// Whether the model computes in bfloat16. Its logits may be float32 all the same, and its cache bytes.
    pub is_bf16: bool,
}

impl Signature {
    pub fn read(graph: &Graph<'_>, config: &Config, embedding: Option<&Embedding>) -> Result<Self> {
        let decoder = &config.decoder;
        let outputs: HashMap<_, _> = graph.outputs.iter().map(|&id| (&*graph[id].name, &graph[id])).collect();
        let output = |name: &str| outputs.get(name).copied().with_context(|| format!("the graph has no output {name}"));
        let mut readers = vec![Vec::new(); graph.values.len()];
        for node in &graph.nodes {
            node.inputs.iter().flatten().for_each(|id| readers[id.0].push(node));
        }
        let (mut ids, mut mask, mut positions, mut states) = (None, None, None, Vec::new());
        let (mut kept_logits, mut grows) = (None, false);
        for &id in &graph.inputs {
            let value = &graph[id];
            if value.name == decoder.name("input_ids") {
                ids = Some(integer_port(value)?);
            } else if value.name == decoder.name("attention_mask") {
                mask = Some(integer_port(value)?);
            } else if value.name == decoder.name("position_ids") {
                let planes = if rank(value) == 3 { vec![dimension(value, 0).unwrap_or(3)] } else { Vec::new() };
                positions = Some((integer_port(value)?, planes));
            } else if matches!(value.name.as_str(), "num_logits_to_keep" | "logits_to_keep") {
                kept_logits = Some((integer_port(value)?, vec![1; rank(value)]));
            } else if value.name == routing::GIVEN_SCORES
                || decoder.hidden_input.as_ref() == Some(&value.name)
                || embedding.is_some_and(|embedding| embedding.outputs.iter().any(|(_, to)| to.name == value.name))
            {
                continue;
            } else if value.name == decoder.name("inputs_embeds") {
                bail!("the graph takes {}, and the folder has no embedding graph that makes them", value.name);
            } else if let Some(present) = present_recent(id, &readers[id.0]) {
                let present = output(&graph[present].name)?.name.clone();
                states.push(State { past: port(value), present, kind: StateKind::Recent(fixed_dimensions(value)?) });
            } else if let Some((kind, present)) = decoder.state(&value.name) {
                output(&present)?;
                let kind = if matches!(kind, "key" | "value") {
                    cache(value, &readers[id.0], config)
                } else {
                    StateKind::Recurrent(fixed_dimensions(value)?)
                };
                grows |= matches!(kind, StateKind::Cache { .. }) && !is_updated_in_place(&readers[id.0]);
                states.push(State { past: port(value), present, kind });
            } else if value.name == decoder.name("block_table") {
                bail!("it is paged for onnxruntime-genai's Engine; take an ordinary export, which is paged at load");
            } else {
                bail!("the graph's input {} is none of token ids, mask, positions and past state", value.name);
            }
        }

        let logits = output(decoder.name("logits"))?;
        let is_float = logits.dtype.is_half() || logits.dtype == DataType::F32;
        ensure!(is_float, "the logits are {}, not float16, bfloat16 or float32", logits.dtype);
        let packed_nodes = || graph.nodes.iter().filter(|node| node.is(NIBBLE_DOMAIN, packed::OP_TYPE));
        let attention = graph.nodes.iter().filter(|node| node.is(MICROSOFT_DOMAIN, "GroupQueryAttention"));
        let queries = attention.chain(packed_nodes()).filter_map(|node| node.input(0));
        let counts_columns = graph.nodes.iter().any(|node| node.is("", "Range") || node.is("", "CumSum"));
        Ok(Self {
            takes_ids: ids.is_some(),
            needs_exact_mask: grows || config.is_optimum,
            needs_even_rows: grows || config.is_optimum && positions.is_none() && counts_columns,
            ids: ids
                .or(embedding.map(|embedding| embedding.ids.clone()))
                .with_context(|| format!("the graph has no input {}", decoder.name("input_ids")))?,
            mask,
            positions,
            logits: port(logits),
            logits_width: dimension(logits, 2).unwrap_or(config.vocab_size),
            pruned: dimension(logits, 1) == Some(1),
            kept_logits,
            router_scores: output(routing::SCORES).ok().and_then(|scores| dimension(scores, 1)),
            states,
            grows,
            branches: graph.nodes.iter().any(|node| node.is("", "If")),
            rotary_switch: rotary_switch(graph),
            packed: packed_nodes().next().is_some(),
            is_bf16: graph.outputs.iter().copied().chain(queries).any(|id| graph[id].dtype == DataType::BF16),
        })
    }

    /// What a token takes of the input of positions.
    pub fn position_bytes(&self) -> usize {
        self.positions.as_ref().map_or(0, |(port, planes)| port.dtype.bytes(planes.iter().product()))
    }

    /// Whether prompts of different lengths can share their first step, padded on the right.
    pub fn takes_padding(&self) -> bool {
        !self.pruned && !self.needs_even_rows && self.keeps_rows()
    }

    /// Whether a sequence can run alone on its own row of a batch's state, where padding cannot reach it.
    pub fn has_separable_rows(&self) -> bool {
        let is_aligned = |state: &State| state.bytes(1, 1).is_multiple_of(BOUND_ALIGNMENT);
        self.mask.is_some() && !self.needs_even_rows && !self.evicts() && self.states.iter().all(is_aligned)
    }

    fn evicts(&self) -> bool {
        self.states.iter().any(|state| matches!(state.kind, StateKind::Cache { evicting: true, .. }))
    }

    /// Whether a shorter mask takes a sequence back by any number of tokens.
    pub fn can_rewind(&self) -> bool {
        self.keeps_rows() && !self.states.iter().any(State::is_per_sequence)
    }

    /// Whether every token keeps rows of its own, and those that the mask hides leave no trace.
    fn keeps_rows(&self) -> bool {
        let keeps_rows =
            |state: &State| matches!(state.kind, StateKind::Cache { evicting: false, .. } | StateKind::Recent(_));
        self.mask.is_some() && !self.grows && self.states.iter().all(keeps_rows)
    }

    /// The bytes of all state with room for `capacity` tokens a sequence.
    pub fn state_bytes(&self, batch: usize, capacity: usize) -> usize {
        (1 + usize::from(self.grows)) * self.states.iter().map(|state| state.bytes(batch, capacity)).sum::<usize>()
    }

    /// The bytes of the recurrences' state. A step reads and writes all of it.
    pub fn recurrent_bytes(&self, batch: usize) -> usize {
        self.states.iter().filter(|state| state.is_recurrent()).map(|state| state.bytes(batch, 0)).sum()
    }

    /// The bytes of state that a decode step reads when each sequence has `length` tokens.
    pub fn state_bytes_read(&self, batch: usize, length: usize) -> usize {
        let read = |state: &State| match state.kind {
            StateKind::Cache { heads, row, window, .. } => {
                state.past.dtype.bytes(batch * heads * length.min(window.unwrap_or(length)) * row)
            }
            StateKind::Recurrent(_) | StateKind::Recent(_) => state.bytes(batch, length),
        };
        self.states.iter().map(read).sum()
    }
}

impl State {
    /// With room for `capacity` tokens a sequence. An evicting cache has its window, and at most `spare` rows more.
    pub fn shape(&self, batch: usize, capacity: usize, spare: usize) -> Vec<usize> {
        match self.kind {
            StateKind::Cache { heads, row, window, evicting } => {
                let rows = window.filter(|_| evicting).map_or(capacity, |least| capacity.clamp(least, least + spare));
                vec![batch, heads, rows, row]
            }
            StateKind::Recurrent(ref dimensions) | StateKind::Recent(ref dimensions) => {
                [&[batch], &dimensions[..]].concat()
            }
        }
    }

    /// As a pool: a cache in `blocks` of `block_tokens` each, and any other state in `slots`.
    pub fn pooled_shape(&self, blocks: usize, block_tokens: usize, slots: usize) -> Vec<usize> {
        match self.kind {
            StateKind::Cache { heads, row, .. } => vec![blocks, heads, block_tokens, row],
            StateKind::Recurrent(_) | StateKind::Recent(_) => self.shape(slots, 0, 0),
        }
    }

    pub fn is_recurrent(&self) -> bool {
        matches!(self.kind, StateKind::Recurrent(_))
    }

    /// How many layers have these. Each has keys and values, or a convolution and a recurrence, and perhaps exact rows.
    pub fn layers(all: &[Self]) -> usize {
        all.iter().filter(|state| !matches!(state.kind, StateKind::Recent(_))).count() / 2
    }

    /// Whether its size is the same for any number of tokens.
    pub fn is_per_sequence(&self) -> bool {
        !matches!(self.kind, StateKind::Cache { .. })
    }

    fn bytes(&self, batch: usize, capacity: usize) -> usize {
        self.past.dtype.bytes(self.shape(batch, capacity, ROWS_BEYOND_WINDOW).iter().product())
    }
}

/// The number that an `If` compares a length with.
fn rotary_switch(graph: &Graph<'_>) -> Option<usize> {
    graph.nodes.iter().filter(|node| node.is("", "If")).find_map(|branch| {
        let test = graph.nodes.iter().find(|node| node.output(0) == branch.input(0))?;
        let number = *graph[test.input(1)?].constant.as_ref()?.to_integers()?.first()?;
        let widest = match test.op_type.as_str() {
            "Greater" | "LessOrEqual" => number,
            "GreaterOrEqual" | "Less" => number.checked_sub(1)?,
            _ => return None,
        };
        widest.try_into().ok()
    })
}

/// Whether only attention operators that append to a cache read it. To any other, its shape says its length.
fn is_updated_in_place(readers: &[&Node<'_>]) -> bool {
    readers.iter().all(|node| node.is(MICROSOFT_DOMAIN, "GroupQueryAttention") || node.domain == NIBBLE_DOMAIN)
}

fn cache(value: &Value<'_>, readers: &[&Node<'_>], config: &Config) -> StateKind {
    let attention = readers.first();
    let positive = |name| match attention?.attributes.get(name)? {
        Attribute::Int(number @ 1..) => Some(*number as usize),
        _ => None,
    };
    let channels_per_element = if positive("kv_cache_bit_width") == Some(4) { 2 } else { 1 };
    StateKind::Cache {
        heads: dimension(value, 1).unwrap_or(config.decoder.num_key_value_heads),
        row: dimension(value, 3).unwrap_or(config.decoder.head_size / channels_per_element),
        window: positive("local_window_size"),
        evicting: positive("sliding_window_cache").is_some(),
    }
}

/// If the value is the exact rows of a packed cache, their successor.
fn present_recent(id: ValueId, readers: &[&Node<'_>]) -> Option<ValueId> {
    let is_owner =
        |node: &&&Node<'_>| node.is(NIBBLE_DOMAIN, packed::OP_TYPE) && node.input(slot::PAST_RECENT) == Some(id);
    readers.iter().find(is_owner)?.output(slot::PRESENT_RECENT)
}

/// Those after the batch.
fn fixed_dimensions(value: &Value<'_>) -> Result<Vec<usize>> {
    let dimensions: Option<Vec<usize>> = value.shape.as_ref().and_then(|shape| shape.iter().skip(1).copied().collect());
    dimensions.with_context(|| format!("the graph leaves the size of {} open", value.name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exact_rows_add_no_layers() {
        let cache = StateKind::Cache { heads: 1, row: 50, window: None, evicting: false };
        let (recurrent, recent) = (StateKind::Recurrent(Vec::new()), StateKind::Recent(Vec::new()));
        let past = Port { name: String::new(), dtype: DataType::F16 };
        let states = [&cache, &cache, &recent, &recurrent, &recurrent, &cache, &cache, &recent].map(|kind| State {
            past: past.clone(),
            present: String::new(),
            kind: kind.clone(),
        });
        assert_eq!(State::layers(&states), 3);
    }
}
