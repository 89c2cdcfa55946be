//! `nibble convert`.

mod calibration;
mod folder;
mod round_trip;

use std::fmt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use calibration::Calibration;
use folder::Draft;
use nibble_generate::compression::layers;
use nibble_generate::config::CONFIG_FILE;
use nibble_generate::files;
use nibble_generate::model::Model;
use nibble_graph::packed::{self, CacheFormat};
use nibble_onnx::{OnnxFile, Packing};
use serde::Serialize;

use crate::args::{Common, count};
use crate::cache::{self, CacheArgs};
use crate::output::say;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// The folder to make
    out: PathBuf,
    #[command(flatten)]
    cache: CacheArgs,
    /// Run the model on this text, and centre and scale its keys by what it shows; needs a GPU
    #[arg(long, value_name = "FILE")]
    calibrate: Option<PathBuf>,
    /// The longest sequence to calibrate for [default: the model's whole context]
    #[arg(long, value_name = "N", value_parser = count, requires = "calibrate")]
    context: Option<usize>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    out: PathBuf,
    format_version: i64,
    layers: Vec<LayerReport>,
    /// Of all layers, for one token.
    bytes_per_token: usize,
    original_bytes_per_token: usize,
    /// The newest tokens that a query sees exactly, and what their rows take in all layers.
    recent: Option<usize>,
    bytes_per_sequence: usize,
    notices: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
struct LayerReport {
    keys: &'static str,
    values: &'static str,
    calibrated: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let compression = args.cache.compression();
    compression.formats()?;
    let model = args.common.open_model()?;
    let destination = folder::destination(&model.folder, &args.out)?;
    let graph = model.file.graph()?;
    let cannot = || format!("cannot convert {}", model.file.path().display());
    let name = file_name(&model).with_context(cannot)?;
    let layers = layers::find(&model, &graph).with_context(cannot)?;
    for layer in &layers {
        nibble_ops::check(&graph, layer.node).with_context(|| layer.label()).with_context(cannot)?;
    }
    let mut notices = Vec::new();
    let mut packings = compression.choose(&graph, &layers, &mut notices)?;
    let mut converted = model.file.packed(&packings)?;
    notices.extend(cache::check(&converted).with_context(cannot)?);
    let prepare = |text: &PathBuf| Calibration::prepare(&args.common, &model, text, args.context);
    let calibration = args.calibrate.as_ref().map(prepare).transpose()?;

    let files = files_to_copy(&model, &name, &mut notices)?;
    let draft = Draft::copy(&model.folder, files, destination)?;
    let is_described = Path::new(&model.config.decoder.filename) == name && draft.path().join(CONFIG_FILE).exists();
    if !is_described && !model.config.is_optimum {
        draft.write(CONFIG_FILE.as_ref(), config_naming(&model, &name)?.as_bytes())?;
    }
    let open = |file: &OnnxFile| {
        let graph = draft.write(&name, file.bytes())?;
        Model::open(if model.config.is_optimum { &graph } else { draft.path() })
    };
    if let Some(calibration) = calibration {
        notices.extend(calibration.run(&graph, &layers, &mut packings, open).context("cannot calibrate")?);
        converted = model.file.packed(&packings)?;
    }
    open(&converted).with_context(cannot)?;
    draft.finish()?;

    notices.iter().map(String::as_str).chain(compression.advice()).for_each(|notice| say!("note: {notice}"));
    super::print(&Report::new(args.out.clone(), &packings, notices)?, args.json)
}

/// With their sizes. `name` is the decoder's file, which is not among them.
fn files_to_copy(model: &Model, name: &Path, notices: &mut Vec<String>) -> Result<Vec<(PathBuf, u64)>> {
    let mut needed = Vec::from_iter(model.embedding.as_ref().map(|embedding| embedding.file.path().to_owned()));
    for graph in needed.clone().iter().map(PathBuf::as_path).chain([model.file.path()]) {
        needed.extend(OnnxFile::data_locations(graph)?.iter().map(|location| graph.with_file_name(location)));
    }
    let is_needed = |name: &Path| needed.iter().any(|file| file.starts_with(model.folder.join(name)));
    let mut contents = folder::list(&model.folder, name)?;
    for link in &contents.outside {
        let leads_out = format!("{} is a link that leads out of the model's folder", link.display());
        ensure!(!is_needed(link), "{leads_out}, so ONNX Runtime would not load it; copy it there");
        notices.extend((link != CONFIG_FILE).then(|| format!("{leads_out}, and is left out")));
    }
    // Optimum's other precisions are not converted, and one of them would be chosen in place of this one.
    let is_other_graph = |name: &Path| name.to_string_lossy().contains(".onnx") && !is_needed(name);
    contents.files.retain(|(name, _)| !(model.config.is_optimum && is_other_graph(name)));
    Ok(contents.files)
}

/// The path of the ONNX file within the folder.
fn file_name(model: &Model) -> Result<PathBuf> {
    let name = model.file.path().strip_prefix(&model.folder).ok();
    let name = name.filter(|name| name.components().all(|part| matches!(part, Component::Normal(_))));
    Ok(name.with_context(|| format!("it is outside the folder of its {CONFIG_FILE}"))?.to_owned())
}

/// The model's configuration, with another ONNX file as its decoder.
fn config_naming(model: &Model, name: &Path) -> Result<String> {
    let mut config: serde_json::Value = serde_json::from_str(&files::read_text(&model.folder.join(CONFIG_FILE))?)?;
    config["model"]["decoder"]["filename"] = serde_json::to_value(name)?;
    Ok(serde_json::to_string_pretty(&config)? + "\n")
}

impl Report {
    fn new(out: PathBuf, packings: &[Packing], notices: Vec<String>) -> Result<Self> {
        let (mut bytes_per_token, mut original_bytes_per_token, mut bytes_per_sequence) = (0, 0, 0);
        for &Packing { kv_heads, head_size, formats, recent, .. } in packings {
            for format in formats {
                bytes_per_token += kv_heads * format.row_bytes(head_size)?;
                original_bytes_per_token += kv_heads * head_size * size_of::<half::f16>();
            }
            if let Some(recent) = recent {
                let [rows, width] = packed::recent_shape(recent, head_size)?;
                bytes_per_sequence += kv_heads * rows * width * size_of::<half::f16>();
            }
        }
        let layer = |packing: &Packing| {
            let [keys, values] = packing.formats.map(CacheFormat::name);
            LayerReport { keys, values, calibrated: packing.key_transform.is_some() }
        };
        let recent = packings.iter().find_map(|packing| packing.recent);
        let (layers, format_version) = (packings.iter().map(layer).collect(), packed::format_version(recent));
        Ok(Self {
            out,
            format_version,
            layers,
            bytes_per_token,
            original_bytes_per_token,
            recent,
            bytes_per_sequence,
            notices,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "wrote {}", self.out.display())?;
        for run in self.layers.chunk_by(|a, b| a == b) {
            let LayerReport { keys, values, calibrated } = run[0];
            let (noun, how) =
                (if run.len() == 1 { "layer" } else { "layers" }, if calibrated { "calibrated " } else { "" });
            writeln!(f, "{:>6} {noun}: {how}{keys} keys, {values} values", run.len())?;
        }
        let (bytes, original) = (self.bytes_per_token, self.original_bytes_per_token);
        let ratio = original as f64 / bytes as f64;
        writeln!(f, "cache: {bytes} bytes a token in place of {original}, a ratio of {ratio:.2}")?;
        let (first, bytes) = (packed::FIRST_TOKENS, self.bytes_per_sequence);
        let exact = |recent| {
            writeln!(f, "exact: the first {first} and the newest {recent} tokens, in {bytes} bytes a sequence")
        };
        self.recent.map_or(Ok(()), exact)
    }
}
