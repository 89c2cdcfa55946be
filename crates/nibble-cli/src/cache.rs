//! The flags that choose a compressed KV cache.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use nibble_generate::compression::Compression;
use nibble_generate::model::Model;
use nibble_graph::packed::{self, CacheFormat, MOST_RECENT};
use nibble_onnx::OnnxFile;
use nibble_ops::Target;

use crate::args::count;
use crate::output::say;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("formats").args(["kv", "keys", "values"]).multiple(true))]
pub struct CacheArgs {
    /// Compress the cache's keys and values to this format. Keys become q8 in a model that is known to need it
    #[arg(long, value_name = "FORMAT", value_parser = format())]
    kv: Option<CacheFormat>,
    /// The format of keys, whatever the model
    #[arg(long, value_name = "FORMAT", value_parser = format())]
    keys: Option<CacheFormat>,
    /// The format of values
    #[arg(long, value_name = "FORMAT", value_parser = format())]
    values: Option<CacheFormat>,
    /// A query sees the first 4 tokens and its newest N in 16 bits; 128 is advised
    #[arg(long, value_name = "N", value_parser = recent(), requires = "formats")]
    recent: Option<usize>,
    /// Keep the first N and the last N attention layers in q8
    #[arg(long, value_name = "N", value_parser = count, requires = "formats")]
    q8_edges: Option<usize>,
}

fn format() -> impl TypedValueParser<Value = CacheFormat> {
    PossibleValuesParser::new(CacheFormat::ALL.map(CacheFormat::name)).try_map(|name| name.parse())
}

fn recent() -> impl TypedValueParser<Value = usize> {
    RangedU64ValueParser::new().range(1..=MOST_RECENT as u64)
}

impl CacheArgs {
    pub fn compression(&self) -> Compression {
        let &Self { kv, keys, values, recent, q8_edges } = self;
        Compression { kv, keys, values, recent, q8_edges }
    }

    /// The model with the cache that the flags ask for, if they ask for any.
    pub fn apply(&self, model: Arc<Model>) -> Result<Arc<Model>> {
        let mut notices = Vec::new();
        let compressed = self.compression().apply(model.clone(), &mut notices)?;
        if !Arc::ptr_eq(&model, &compressed) {
            notices.extend(check(&compressed.file).with_context(|| Compression::failure(&model))?);
        }
        notices.iter().for_each(|notice| say!("note: {notice}"));
        Ok(compressed)
    }
}

/// Fails if Nibble declines a converted node, which no other provider can run. Others are worth a notice.
pub fn check(converted: &OnnxFile) -> Result<Option<String>> {
    let declined = nibble_engine::claim(&converted.graph()?, &[], &Target::SMALLEST)?.declined;
    if let Some(reason) = declined.0.get(packed::OP_TYPE).and_then(|reasons| reasons.keys().next()) {
        bail!("Nibble could not run its attention on a packed cache: {reason}");
    }
    Ok((!declined.0.is_empty()).then(|| format!("as in the original, Nibble declines {declined}")))
}
