//! `nibble eval`.

mod haystack;
mod needle;
mod perplexity;
mod softmax;

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nibble_generate::Limits;
use nibble_generate::model::Model;
use nibble_generate::runtime::{Session, Setting, Stats};
use nibble_generate::text::Tokenizer;
use serde::Serialize;

use crate::args::{Common, count};
use crate::cache::CacheArgs;

const CONTEXT: usize = 2048;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("task").args(["text", "needle"]).multiple(true).required(true))]
pub struct Args {
    /// Measure perplexity on this text
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Hide numbers in filler at five depths, and ask for them
    #[arg(long)]
    needle: bool,
    /// The model to compare with, such as the one that MODEL was converted from
    #[arg(long, value_name = "MODEL")]
    baseline: Option<PathBuf>,
    /// A provider option for the baseline only; may be repeated
    #[arg(long = "baseline-option", value_name = "KEY=VALUE", requires = "baseline")]
    baseline_options: Vec<Setting>,
    /// Tokens in each window of the text and in each haystack [default: 2048, or the model's context if less]
    #[arg(long, value_name = "N", value_parser = count)]
    context: Option<usize>,
    /// The most tokens of the text to use [default: all]
    #[arg(short = 'n', long, value_name = "N", value_parser = count, requires = "text")]
    tokens: Option<usize>,
    /// Score only the predictions that follow more than N tokens of their window
    #[arg(long, value_name = "N", default_value_t = 0, requires = "text")]
    score_from: usize,
    /// Needles at each depth
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = count, requires = "needle")]
    trials: usize,
    /// Chooses the needles and the filler
    #[arg(long, value_name = "N", default_value_t = 0, requires = "needle")]
    seed: u64,
    /// The most tokens in one step; 1 runs the decode kernels alone
    #[arg(long, value_name = "N", default_value_t = Limits::DEFAULT.prefill_chunk, value_parser = count)]
    prefill_chunk: usize,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    cache: CacheArgs,
}

#[derive(Serialize)]
struct Report {
    model: PathBuf,
    baseline: Option<PathBuf>,
    context: usize,
    text: Option<perplexity::Report>,
    needle: Option<needle::Report>,
    stats: Stats,
    baseline_stats: Option<Stats>,
}

pub fn run(args: &Args) -> Result<()> {
    let model = args.cache.apply(args.common.open_model()?)?;
    let baseline = args.baseline.as_deref().map(Model::open).transpose().context("the baseline")?;
    let models = || [&model].into_iter().chain(&baseline);
    let context = args.context.unwrap_or(models().map(|model| model.config.context_length).fold(CONTEXT, usize::min));
    models().try_for_each(|model| model.check_length(context))?;
    let tokenizer = Tokenizer::open(&model, true)?;
    baseline.iter().try_for_each(|baseline| check_comparable(&model, &tokenizer, baseline))?;
    let windows = args.text.as_deref().map(|path| perplexity::windows(&tokenizer, path, context, args.tokens));
    let (windows, from) = (windows.transpose()?, args.score_from);
    let has_scores = windows.as_ref().is_none_or(|windows| windows[0].len() - 1 > from);
    ensure!(has_scores, "--score-from {from} leaves no token to predict; use a longer text or context");
    let (start, encode) = (tokenizer.start()?, |text: &str| tokenizer.encode_plain(text));
    let haystacks =
        args.needle.then(|| haystack::build(&start, &encode, context, args.trials, args.seed)).transpose()?;

    let (runtime, plugin) = args.common.start()?;
    let options = [args.common.options.clone(), args.common.options_with(&args.baseline_options)];
    let load = |(model, options): (_, &Vec<_>)| Session::nibble(&runtime, &plugin, model, options);
    let sessions = models().zip(&options).map(load).collect::<Result<Vec<_>>>()?;
    let text = windows.map(|windows| perplexity::measure(&sessions, &windows, args.prefill_chunk, from)).transpose()?;
    let needle = haystacks.map(|all| needle::search(&sessions, &tokenizer, &all, args.prefill_chunk)).transpose()?;
    let (stats, baseline_stats) = (sessions[0].stats()?, sessions.get(1).map(Session::stats).transpose()?);
    let (model, baseline) = (args.common.model.clone(), args.baseline.clone());
    super::print(&Report { model, baseline, context, text, needle, stats, baseline_stats }, args.json)
}

fn check_comparable(model: &Model, tokenizer: &Tokenizer, baseline: &Model) -> Result<()> {
    model.check_same_width(baseline, ["the model", "the baseline"])?;
    let agree = !Tokenizer::exists_for(baseline) || tokenizer.has_tokens_of(&Tokenizer::open(baseline, true)?);
    ensure!(agree, "the model and the baseline have different tokenizers, so their logits cannot be compared");
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.model.display())?;
        self.baseline.iter().try_for_each(|baseline| write!(f, " against {}", baseline.display()))?;
        writeln!(f, ", with a context of {} tokens", self.context)?;
        self.text.iter().try_for_each(|text| write!(f, "\n{text}"))?;
        self.needle.iter().try_for_each(|needle| write!(f, "\n{needle}"))
    }
}
