//! Recognises the models whose keys are known to need more than a few bits.
//!
//! A row's error grows with its length. A large bias makes every key long, and the error then drowns the small part
//! that tells tokens apart. Many query heads to a KV head is the sign by which the published rule knows such models.

use std::ops::Range;

use nibble_graph::schema::attention::slot;
use nibble_graph::{Attributes, Graph, ValueId};

use super::layers::Layer;
use crate::logits::widen;

const LEAST_GROUP: usize = 6;
/// For the root mean square of a head's bias. Qwen2.5-7B has about 1 in most layers, and over 25 in two.
const LEAST_BIAS: f32 = 4.0;

/// Why the keys should be q8, if they should.
pub(super) fn reason(graph: &Graph<'_>, layers: &[Layer<'_>]) -> Option<String> {
    let biases = layers.iter().enumerate().filter_map(|(index, layer)| Some((index, largest_bias(graph, layer)?)));
    if let Some((index, bias @ LEAST_BIAS..)) = biases.max_by(|a, b| a.1.total_cmp(&b.1)) {
        return Some(format!("attention layer {index} has a large key bias (root mean square {bias:.1})"));
    }
    let group = layers.iter().map(|layer| layer.heads / layer.kv_heads).max()?;
    (group >= LEAST_GROUP).then(|| format!("{group} query heads share each KV head"))
}

fn largest_bias(graph: &Graph<'_>, layer: &Layer<'_>) -> Option<f32> {
    let (source, first) = match layer.node.input(slot::KEY_VALUE[0]) {
        Some(keys) => (keys, 0),
        None => (layer.node.input(slot::QUERY)?, layer.heads * layer.head_size),
    };
    let bias = bias(graph, source, first..first + layer.kv_heads * layer.head_size)?;
    let size = |head: &[f32]| (head.iter().map(|x| x * x).sum::<f32>() / head.len() as f32).sqrt();
    bias.chunks(layer.head_size).map(size).reduce(f32::max)
}

/// The constant that was last added to these columns of a value, looking through nodes that keep its size.
fn bias(graph: &Graph<'_>, id: ValueId, columns: Range<usize>) -> Option<Vec<f32>> {
    let node = graph.nodes.iter().find(|node| node.outputs.contains(&Some(id)))?;
    let constant = |slot| graph[node.input(slot)?].constant.as_ref();
    let added = match node.op_type.as_str() {
        "Add" => constant(1).or(constant(0))?,
        "MatMulNBits" => constant(5)?,
        "Gemm" => constant(2)?,
        "Cast" | "Identity" | "Reshape" | "RotaryEmbedding" | "MRotaryEmbedding" => {
            return bias(graph, node.input(0)?, columns);
        }
        "Split" => {
            let part = node.outputs.iter().position(|&output| output == Some(id))?;
            let listed = || Some(Attributes::of(node).ints("split").ok()??.to_vec());
            let first = match constant(1).and_then(|sizes| sizes.to_integers()).or_else(listed) {
                Some(sizes) => usize::try_from(sizes.get(..part)?.iter().sum::<i64>()).ok()?,
                None => part * columns.len(),
            };
            return bias(graph, node.input(0)?, first + columns.start..first + columns.end);
        }
        _ => return None,
    };
    Some(widen(added.dtype, &added.bytes)?.get(columns)?.to_vec())
}
