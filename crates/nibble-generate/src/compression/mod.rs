//! The choice of a compressed KV cache, and what it makes of each attention layer.

mod asymmetry;
pub mod layers;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use layers::Layer;
use nibble_graph::Graph;
pub use nibble_graph::packed::CacheFormat;
use nibble_graph::packed::MOST_RECENT;
use nibble_onnx::Packing;

use crate::model::Model;

/// The program's flags of the same names, which `docs/kv-cache.md` explains. By default nothing is compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Compression {
    /// The format of keys and values. Keys become q8 in a model that is known to need it.
    pub kv: Option<CacheFormat>,
    /// These two take precedence.
    pub keys: Option<CacheFormat>,
    pub values: Option<CacheFormat>,
    /// A query sees the first 4 tokens and this many of its newest in 16 bits.
    pub recent: Option<usize>,
    /// So many of the first and of the last attention layers get q8.
    pub q8_edges: Option<usize>,
}

impl Compression {
    /// The model with this cache. Its files stay as they are, and `notices` gets what its user should know.
    pub fn apply(&self, model: Arc<Model>, notices: &mut Vec<String>) -> Result<Arc<Model>> {
        if *self == Self::default() {
            return Ok(model);
        }
        let mut compress = || {
            let graph = model.file.graph()?;
            let packings = self.choose(&graph, &layers::find(&model, &graph)?, notices)?;
            model.with_file(model.file.packed(&packings)?)
        };
        let compressed = compress().with_context(|| Self::failure(&model))?;
        notices.extend(self.advice().map(String::from));
        Ok(compressed)
    }

    /// The context of an error from compressing.
    pub fn failure(model: &Model) -> String {
        format!("cannot compress the cache of {}", model.file.path().display())
    }

    /// Of keys and of values.
    pub fn formats(&self) -> Result<(CacheFormat, CacheFormat)> {
        self.keys
            .or(self.kv)
            .zip(self.values.or(self.kv))
            .context("name a format with --kv, or with --keys and --values")
    }

    /// A better choice than the flags have made.
    pub fn advice(&self) -> Option<&'static str> {
        let is_lossy = self.formats().is_ok_and(|formats| formats != (CacheFormat::Q8, CacheFormat::Q8));
        (is_lossy && self.recent.is_none())
            .then_some("add --recent 128, which keeps the newest tokens in 16 bits and loses far less quality")
    }

    /// What becomes of each layer. Where that is not what was asked for, `notices` gets the reason.
    pub fn choose(&self, graph: &Graph<'_>, layers: &[Layer<'_>], notices: &mut Vec<String>) -> Result<Vec<Packing>> {
        let (mut keys, values) = self.formats()?;
        if let Some(recent) = self.recent {
            ensure!((1..=MOST_RECENT).contains(&recent), "--recent is {recent}, but must be from 1 to {MOST_RECENT}");
        }
        if let Some(reason) = asymmetry::reason(graph, layers).filter(|_| keys != CacheFormat::Q8) {
            if self.keys.is_some() {
                notices.push(format!("{reason}, so {keys} keys may ruin this model; measure it with `nibble eval`"));
            } else {
                notices.push(format!("keys are q8, not {keys}, because {reason}; --keys {keys} overrides that"));
                keys = CacheFormat::Q8;
            }
        }
        let (edge, count) = (self.q8_edges.unwrap_or(0), layers.len());
        ensure!(
            edge < count.div_ceil(2),
            "--q8-edges {edge} covers all {count} attention layers; for that, use --kv q8"
        );
        // An evicting cache moves its rows, so it can have no exact ones. It is small, and q8 costs it little.
        let lacks_recent = |layer: &Layer<'_>| self.recent.is_some() && layer.evicts;
        match layers.iter().filter(|layer| lacks_recent(layer)).count() {
            0 => {}
            all if all == count => {
                bail!("--recent needs a cache that keeps all tokens, and every layer's has a window")
            }
            some => {
                notices.push(format!("{some} attention layers keep only a window, and get q8 in place of --recent"))
            }
        }
        let packing = |(index, layer): (usize, &Layer<'_>)| {
            let is_q8 = lacks_recent(layer) || !(edge..count - edge).contains(&index);
            Packing {
                output: layer.output.clone(),
                kv_heads: layer.kv_heads,
                head_size: layer.head_size,
                formats: if is_q8 { [CacheFormat::Q8; 2] } else { [keys, values] },
                recent: self.recent.filter(|_| !layer.evicts),
                key_transform: None,
            }
        };
        Ok(layers.iter().enumerate().map(packing).collect())
    }
}
