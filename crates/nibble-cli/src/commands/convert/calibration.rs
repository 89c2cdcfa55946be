//! Chooses the mean and the scale that are taken out of each channel of the keys before they are packed.
//!
//! A row's error is a fixed share of its length, spread evenly over the channels. So:
//! - The mean goes. It is often most of a key's length, and the softmax does not notice its loss.
//! - A channel is divided by sqrt(the keys' deviation / the queries' size), and the query multiplied by as much. That
//!   makes the product of the two lengths, and with it the scores' error, least.
//! - The first token's key is far from the mean and draws much of the attention. The mean is moved, by that key's
//!   rounding error, so that it is stored exactly. With exact rows it is anyway, and the mean stays.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nibble_generate::compression::layers::Layer;
use nibble_generate::decoder::{Decoder, Style};
use nibble_generate::logits::{finite, widen};
use nibble_generate::model::Model;
use nibble_generate::runtime::{Plugin, Runtime, Session, Tensor};
use nibble_generate::text::Tokenizer;
use nibble_graph::packed::{FIRST_TOKENS, ignores_shifts};
use nibble_graph::schema::attention::slot;
use nibble_graph::{Attributes, Graph};
use nibble_onnx::{OnnxFile, Packing, Probe};

use super::round_trip::round_trip;
use crate::args::Common;

const FEWEST_TOKENS: usize = 128;
const MOST_TOKENS: usize = 1024;
/// No channel is scaled by more than this against the others, in case the text left it idle.
const MOST_SCALE: f32 = 8.0;

pub struct Calibration<'a> {
    common: &'a Common,
    model: &'a Model,
    ids: Vec<u32>,
    context: usize,
    plugin: Plugin,
    runtime: Runtime,
}

impl<'a> Calibration<'a> {
    /// Does what can fail before the weights are copied.
    pub fn prepare(common: &'a Common, model: &'a Model, text: &Path, context: Option<usize>) -> Result<Self> {
        let context = context.unwrap_or(model.config.context_length);
        model.check_length(context)?;
        ensure!(context >= FEWEST_TOKENS, "a context of {context} is too short; calibration needs {FEWEST_TOKENS}");
        let tokenizer = Tokenizer::open(model, true)?;
        let mut ids = [tokenizer.start()?, tokenizer.encode_file(text)?].concat();
        let (shown, found) = (text.display(), ids.len());
        ensure!(found >= FEWEST_TOKENS, "{shown} has {found} tokens, and calibration needs at least {FEWEST_TOKENS}");
        ids.truncate(MOST_TOKENS.min(context));
        let (runtime, plugin) = common.start()?;
        Ok(Self { common, model, ids, context, plugin, runtime })
    }

    /// Gives `packings` their transforms, and returns a notice if some layers can have none. `open` puts a variant
    /// of the model where ONNX Runtime can load it.
    pub fn run(
        &self,
        graph: &Graph<'_>,
        layers: &[Layer<'_>],
        packings: &mut [Packing],
        open: impl FnOnce(&OnnxFile) -> Result<Arc<Model>>,
    ) -> Result<Option<String>> {
        let (mut probes, mut targets) = (Vec::new(), Vec::new());
        for (layer, packing) in layers.iter().zip(packings) {
            if ignores_shifts(layer.node)? {
                probes.push(self.probe(graph, layer)?);
                targets.push(packing);
            }
        }
        let why = "a softcap or a sink, which a shift of the keys would change";
        ensure!(!probes.is_empty(), "every attention layer has {why}; leave --calibrate out");

        let model = open(&self.model.file.probed(&probes)?)?;
        let session = Session::nibble(&self.runtime, &self.plugin, &model, &self.common.options)?;
        let names: Vec<_> = probes.iter().flat_map(Probe::outputs).collect();
        let outputs = Decoder::new(&session, Style::Plain, 1, self.ids.len())?.outputs_for(&self.ids, &names)?;
        for (packing, [queries, keys]) in targets.into_iter().zip(outputs.as_chunks().0) {
            let (queries, keys, size) = (read(queries)?, read(keys)?, packing.head_size);
            let groups = queries.chunks(queries.len() / keys.len() * self.ids.len() * size);
            let heads = groups.zip(keys.chunks(self.ids.len() * size));
            let (means, scales): (Vec<_>, Vec<_>) = heads.map(|(q, k)| fit(q, k, packing)).unzip();
            packing.key_transform = Some([means.concat(), scales.concat()]);
        }
        let left = layers.len() - probes.len();
        Ok((left > 0).then(|| format!("{left} attention layers are not calibrated: they have {why}")))
    }

    /// What is constant over a short text turns with the position. So the probe spreads the tokens over the context.
    fn probe(&self, graph: &Graph<'_>, layer: &Layer<'_>) -> Result<Probe> {
        let table =
            layer.node.input(slot::TABLES[0]).and_then(|id| graph[id].constant.as_ref()?.shape.first().copied());
        let rotates = Attributes::of(layer.node).switch("do_rotary", false)?;
        let tokens = self.ids.len();
        let spread = |rows: usize| (0..tokens).map(|token| (token * rows.min(self.context) / tokens) as i64).collect();
        Ok(Probe {
            output: layer.output.clone(),
            dtype: graph[layer.node.input(slot::QUERY).context("the query is missing")?].dtype,
            head_size: layer.head_size,
            positions: table.filter(|_| rotates).map(spread),
        })
    }
}

fn read(tensor: &Tensor) -> Result<Vec<f32>> {
    let mut bytes = Vec::new();
    tensor.read_into(&mut bytes)?;
    let values = widen(tensor.dtype, &bytes).context("attention is not in floating point")?;
    finite(&values).ok().context("the keys or queries are not finite: the weights are damaged, or fp16 overflowed")?;
    Ok(values)
}

/// The mean and the scale of one KV head, from a row for each token.
fn fit(queries: &[f32], keys: &[f32], packing: &Packing) -> (Vec<f32>, Vec<f32>) {
    let size = packing.head_size;
    let (first, keys) = keys.split_at(size * if packing.recent.is_some() { FIRST_TOKENS } else { 1 });
    let average = |rows: &[f32], channel: usize, of: &dyn Fn(f64) -> f64| {
        rows[channel..].iter().step_by(size).map(|&x| of(x.into())).sum::<f64>() / (rows.len() / size) as f64
    };
    let mean: Vec<f64> = (0..size).map(|channel| average(keys, channel, &|x| x)).collect();
    let logarithm = |channel: usize| {
        let (variance, power) =
            (average(keys, channel, &|x| (x - mean[channel]).powi(2)), average(queries, channel, &|x| x * x));
        ((variance + 1e-6) / (power + 1e-6)).ln() as f32 / 4.0
    };
    let logarithms: Vec<f32> = (0..size).map(logarithm).collect();
    let middle = logarithms.iter().sum::<f32>() / size as f32;
    let scale: Vec<f32> = logarithms.iter().map(|l| (l - middle).exp().clamp(1.0 / MOST_SCALE, MOST_SCALE)).collect();
    if packing.recent.is_some() {
        return (mean.iter().map(|&mean| mean as f32).collect(), scale);
    }

    let offset: Vec<f32> = (0..size).map(|channel| (first[channel] - mean[channel] as f32) / scale[channel]).collect();
    let stored = round_trip(packing.formats[0], &offset);
    ((0..size).map(|channel| first[channel] - stored[channel] * scale[channel]).collect(), scale)
}
