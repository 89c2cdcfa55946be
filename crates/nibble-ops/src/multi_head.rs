//! MultiHeadAttention, as encoders and cross-attention use it. Decoders are faster with GroupQueryAttention, whose cache
//! stays in place.

use anyhow::{Context, Result, bail, ensure};
use nibble_device::KernelSpec;
use nibble_graph::schema::{FLOATS, input_type, limit_slots, optional_input_type};
use nibble_graph::{Attributes, DataType, Graph, Node};

use crate::strided::{Walk, blocks};
use crate::{Call, Op, Place, Planner, Tensor, c_type};

const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;
const BIAS: usize = 3;
const MASK: usize = 4;
const SCORE_BIAS: usize = 5;
const PAST: [usize; 2] = [6, 7];
/// Outputs.
const PRESENT: [usize; 2] = [1, 2];

const MOST_HEAD_SIZE: usize = 512;
const MOST_TOKENS: usize = 1 << 24;

struct MultiHead {
    heads: usize,
    /// 0 for the inverse root of the head size.
    scale: f32,
    masked_bias: f32,
    causal: bool,
}

pub(crate) fn parse(graph: &Graph<'_>, node: &Node<'_>) -> Result<Box<dyn Op>> {
    ensure!(node.input(PAST[1] + 1).is_none(), "past_sequence_length is not supported");
    limit_slots(node, PAST[1] + 1, PRESENT[1] + 1)?;
    let dtype = input_type(graph, node, QUERY, FLOATS)?;
    for slot in [KEY, VALUE, BIAS, SCORE_BIAS, PAST[0], PAST[1]] {
        optional_input_type(graph, node, slot, &[dtype])?;
    }
    optional_input_type(graph, node, MASK, &[DataType::I32])?;
    let [has_keys, has_values] = PAST.map(|slot| node.input(slot).is_some());
    ensure!(has_keys == has_values, "past_key and past_value must be given together");
    let attributes = Attributes::of(node);
    let heads = u16::try_from(attributes.required_int("num_heads")?).ok().filter(|&heads| heads > 0);
    let op = MultiHead {
        heads: heads.context("num_heads must be from 1 to 65535")?.into(),
        scale: attributes.float("scale", 0.0)?,
        masked_bias: attributes.float("mask_filter_value", -10000.0)?,
        causal: attributes.switch("unidirectional", false)?,
    };
    attributes.finish()?;
    for id in [QUERY, KEY, VALUE].into_iter().filter_map(|slot| node.input(slot)) {
        match graph[id].shape.as_deref() {
            Some(&[_, _, Some(channels)]) => check_head_size(channels / op.heads)?,
            Some(&[.., Some(size)]) => check_head_size(size)?,
            _ => {}
        }
    }
    Ok(Box::new(op))
}

fn check_head_size(size: usize) -> Result<()> {
    ensure!((1..=MOST_HEAD_SIZE).contains(&size), "heads have {size} channels, not 1 to {MOST_HEAD_SIZE}");
    Ok(())
}

impl MultiHead {
    /// The query, the key and the value, each as `[batch, heads, tokens, size]`, and with its part of the bias.
    fn projections(&self, planner: &mut Planner<'_>) -> Result<[Tensor; 3]> {
        let (query, key, value) = (planner.input(QUERY)?, planner.optional(KEY), planner.optional(VALUE));
        // Each tensor, and which of how many it is if they are packed.
        let sources = match (key, value) {
            (None, None) => [0, 1, 2].map(|part| (query, Some((part, 3)))),
            (Some(both), None) => [(query, None), (both, Some((0, 2))), (both, Some((1, 2)))],
            (Some(key), Some(value)) => [(query, None), (key, None), (value, None)],
            (None, Some(_)) => bail!("there is a value, but no key"),
        };
        let (bias, heads, mut bias_used) = (planner.optional(BIAS), self.heads, 0);
        let [query, key, value] = [0, 1, 2].map(|index| {
            let ((given, packed), name) = (sources[index], ["query", "key", "value"][index]);
            let tensor = match (&given.shape[..], packed) {
                (&[batch, tokens, width], None) if width.is_multiple_of(heads) => {
                    planner.reshape(given, &[batch, tokens, heads, width / heads])?.permuted(&[0, 2, 1, 3])
                }
                (&[batch, tokens, own, count, size], Some((part, parts))) if [own, count] == [heads, parts] => {
                    planner.reshape(&given.narrowed(3, part, 1), &[batch, tokens, heads, size])?.permuted(&[0, 2, 1, 3])
                }
                (&[_, own, _, _], None) if own == heads && index > 0 => given.clone(),
                (shape, _) => bail!("the {name} has shape {shape:?}, which is none of the layouts for {heads} heads"),
            };
            let size = tensor.shape[3];
            check_head_size(size)?;
            let first = bias_used;
            bias_used += heads * size;
            // Keys and values that come by head have had their bias already.
            let Some(bias) = bias.filter(|bias| given.shape.len() != 4 && bias.shape.first() >= Some(&bias_used))
            else {
                return Ok(tensor);
            };
            let own = planner.reshape(&bias.narrowed(0, first, heads * size), &[heads, 1, size])?;
            let sum = planner.scratch(tensor.dtype, &tensor.shape);
            planner.launch(Walk::new("Add", &sum, &[tensor, own])?.call());
            Ok(sum)
        });
        let all = [query?, key?, value?];
        if let Some(bias) = bias {
            ensure!(bias.shape[..] == [bias_used], "the bias has shape {:?}, but must be [{bias_used}]", bias.shape);
        }
        let [query, key, value] = all.each_ref().map(|tensor| &tensor.shape);
        ensure!(
            query[0] == key[0] && query[3] == key[3] && key[..3] == value[..3],
            "by head, the query, the key and the value are {query:?}, {key:?} and {value:?}, which do not agree"
        );
        Ok(all)
    }
}

/// The past keys (side 0) or values (side 1) with this step's behind them. They are also the present output.
fn with_past(planner: &mut Planner<'_>, side: usize, new: Tensor, past_rows: usize) -> Result<Tensor> {
    let past = planner.optional(PAST[side]);
    if past.is_none() && !planner.has_output(PRESENT[side]) {
        return Ok(new);
    }
    let shape = |rows| [new.shape[0], new.shape[1], rows, new.shape[3]];
    let present = planner.output(PRESENT[side], new.dtype, &shape(past_rows + new.shape[2]));
    if let Some(past) = past {
        let (name, needed) = (["past_key", "past_value"][side], shape(past_rows));
        ensure!(past.shape[..] == needed, "{name} has shape {:?}, but must be {needed:?}", past.shape);
        planner.copy_strided(past, &present.narrowed(2, 0, past_rows))?;
    }
    planner.copy_strided(&new, &present.narrowed(2, past_rows, new.shape[2]))?;
    Ok(present)
}

/// Appends a `Heads` of the kernel. Copies only if the rows are not whole aligned vectors.
fn append_heads(planner: &mut Planner<'_>, call: Call, name: &'static str, tensor: &Tensor) -> Result<Call> {
    let (&[_, heads, rows, size], vector) = (&tensor.shape[..], 16 / tensor.dtype.bytes(1)) else {
        unreachable!("projections have 4 axes");
    };
    let in_vectors = tensor.strides[3] == 1
        && tensor.address()?.offset.is_multiple_of(16)
        && tensor.strides[..3].iter().chain([&size]).all(|stride| stride.is_multiple_of(vector));
    let (place, strides) = if in_vectors {
        (tensor.address()?, tensor.strides[..3].to_vec())
    } else {
        let (place, stride) = planner.rows(tensor)?;
        (place, vec![heads * rows * stride, rows * stride, stride])
    };
    Ok(call.nested(name, |call| call.reads_vectors("data", place).array("strides", strides, Call::long)))
}

/// The place of `key_padding_mask`, its strides as a `[batch, tokens, total]`, and whether it holds lengths.
fn mask(planner: &mut Planner<'_>, [batch, tokens, total]: [usize; 3]) -> Result<(Option<Place>, [usize; 3], bool)> {
    let Some(mask) = planner.optional(MASK) else { return Ok((None, [0; 3], false)) };
    let Tensor { place, shape, strides, .. } = planner.on_device(mask)?;
    Ok(match strides[..] {
        // The longer form goes on with where each sequence's queries and keys start, which the shapes tell as well.
        [stride] if [batch, 3 * batch + 2].contains(&shape[0]) => (place, [stride, 0, 0], true),
        [outer, inner] if shape[..] == [batch, total] => (place, [outer, 0, inner], false),
        [outer, middle, inner] if shape[..] == [batch, tokens, total] => (place, [outer, middle, inner], false),
        _ => bail!(
            "key_padding_mask has shape {shape:?}, but must be [{batch}], [{batch}, {total}] or \
             [{batch}, {tokens}, {total}]"
        ),
    })
}

impl Op for MultiHead {
    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let [query, key, value] = self.projections(planner)?;
        let past_rows = planner.optional(PAST[0]).and_then(|past| past.shape.get(2).copied()).unwrap_or(0);
        let (key, value) = (with_past(planner, 0, key, past_rows)?, with_past(planner, 1, value, past_rows)?);
        let (dtype, heads, batch, tokens, total) =
            (query.dtype, self.heads, query.shape[0], query.shape[2], key.shape[2]);
        let (size, value_size) = (key.shape[3], value.shape[3]);
        ensure!(tokens.max(total) <= MOST_TOKENS, "there are {tokens} queries and {total} keys; the limit is 2^24");
        let (mask, mask_strides, mask_is_length) = mask(planner, [batch, tokens, total])?;
        let bias = planner.optional(SCORE_BIAS);
        let bias_strides =
            bias.map_or(Ok([0; 4].into()), |bias| bias.broadcast_strides(&[batch, heads, tokens, total]));
        let bias_strides = bias_strides.context("attention_bias does not suit the scores")?;

        // Three tiles of 16 rows a warp must fit the 99 KB of the smallest GPU.
        let warps = (2048 / dtype.bytes(size.max(value_size)).next_power_of_two()).min(4);
        let kernel = KernelSpec::new("multi_head/attend.cu", "multi_head_attention")
            .with("ELEMENT", c_type(dtype))
            .with("HEAD", size)
            .with("VALUE_HEAD", value_size)
            .with("WARPS", warps);
        let y = planner.output(0, dtype, &[batch, tokens, heads * value_size]);
        let mut call = Call::new(kernel, [blocks(batch * heads * tokens.div_ceil(16 * warps), 1)?, 1, 1], 32 * warps)
            .traffic(query.bytes() + key.bytes() + value.bytes() + y.bytes())
            .writes("y", y.place);
        for (name, tensor) in [("queries", &query), ("keys", &key), ("values", &value)] {
            call = append_heads(planner, call, name, tensor)?;
        }
        planner.launch(
            call.reads("bias", bias.and_then(|bias| bias.place))
                .array("bias_strides", bias_strides, Call::long)
                .reads("mask", mask)
                .array("mask_strides", mask_strides, Call::long)
                .flag("mask_is_length", mask_is_length)
                .float("masked_bias", self.masked_bias)
                .float("scale", if self.scale == 0.0 { (size as f32).sqrt().recip() } else { self.scale })
                .int("heads", heads)
                .int("tokens", tokens)
                .int("total", total)
                // A single query sees all keys, as on ONNX Runtime's own providers.
                .int("seen_first", if self.causal && tokens > 1 { past_rows + 1 } else { total }),
        );
        Ok(())
    }
}
