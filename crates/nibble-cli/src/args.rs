//! Arguments that several commands share.

use std::fmt;
use std::ops::Deref;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Error, Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use nibble_generate::decoder::Style;
use nibble_generate::generator::MOST_DRAFTS;
use nibble_generate::model::Model;
use nibble_generate::runtime::{Plugin, Runtime, Setting};
use nibble_generate::{DraftSource, Speculation};

use crate::progress;

#[derive(clap::Args)]
pub struct Common {
    /// A model folder, an .onnx file in it, or a Hugging Face repository: OWNER/NAME[/FOLDER]
    pub model: PathBuf,
    #[command(flatten)]
    setup: Setup,
}

/// What a model runs on.
#[derive(clap::Args)]
pub struct Setup {
    /// A provider option; may be repeated
    #[arg(short, long = "option", value_name = "KEY=VALUE")]
    pub options: Vec<Setting>,
    /// ONNX Runtime's library or its folder [default: ORT_DYLIB_PATH, then the active Python's]
    #[arg(long, value_name = "PATH")]
    pub ort: Option<PathBuf>,
    /// The plugin library [default: libnibble_ep.so beside this program]
    #[arg(long, value_name = "PATH")]
    pub plugin: Option<PathBuf>,
    /// Which of the usable GPUs to run on
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub device: usize,
}

impl Common {
    pub fn open_model(&self) -> Result<Arc<Model>> {
        Model::open(&self.model)
    }
}

impl Deref for Common {
    type Target = Setup;

    fn deref(&self) -> &Setup {
        &self.setup
    }
}

impl Setup {
    pub fn start(&self) -> Result<(Runtime, Plugin)> {
        let runtime = Runtime::load(self.ort.as_deref())?;
        let plugin = Plugin::register(&runtime, self.plugin.as_deref(), self.device)?;
        progress::watch_compilations(plugin.compilation_counter());
        Ok((runtime, plugin))
    }

    /// The `-o` options, with `more` added and taking precedence.
    pub fn options_with(&self, more: &[Setting]) -> Vec<Setting> {
        let kept = self.options.iter().filter(|option| more.iter().all(|other| other.key != option.key));
        kept.chain(more).cloned().collect()
    }
}

/// What the commands that generate share.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("drafter").arg("speculate"))]
pub struct SpeculationArgs {
    /// Check drafts of the next tokens in each step. The drafter is ngram, mtp (the model's own head), or a smaller
    /// model with the same tokenizer [default: ngram for serve, and otherwise none]
    #[arg(long, value_name = "DRAFTER")]
    pub speculate: Option<PathBuf>,
    /// The drafts of a sequence in a step [default: by the acceptance and the load, down to none]
    #[arg(long, value_name = "N", requires = "drafter", value_parser = drafts())]
    pub drafts: Option<usize>,
}

fn drafts() -> impl TypedValueParser<Value = usize> {
    RangedU64ValueParser::new().range(1..=MOST_DRAFTS as u64)
}

impl SpeculationArgs {
    pub fn open(&self) -> Result<Option<Speculation>> {
        let name = self.speculate.as_deref().filter(|name| name.as_os_str() != "none");
        ensure!(name.is_some() || self.drafts.is_none(), "--drafts needs a drafter, and --speculate is none");
        let source = name.map(DraftSource::named).transpose()?;
        Ok(source.map(|source| Speculation { source, drafts: self.drafts }))
    }
}

/// What the commands that time a model share.
#[derive(clap::Args)]
pub struct Timing {
    /// What to time
    #[arg(value_name = "BATCHxPROMPT_LENGTH", default_value = "1x128")]
    pub cases: Vec<Case>,
    /// How the model is called
    #[arg(long, value_parser = style(), default_value = "fixed")]
    pub style: Style,
    /// Print one line of JSON
    #[arg(long)]
    pub json: bool,
}

impl Timing {
    /// Fails if a case with `tokens` decode steps is longer than the model allows.
    pub fn check_lengths(&self, model: &Model, tokens: usize) -> Result<()> {
        self.cases.iter().try_for_each(|case| model.check_length(case.prompt_length + tokens))
    }
}

/// Parses the way in which a model is called.
pub fn style() -> impl TypedValueParser<Value = Style> {
    const STYLES: [(Style, &str, &str); 3] = [
        (Style::Fixed, "fixed", "Buffers bound once, with a zero-padded mask"),
        (Style::GrowingMask, "growing-mask", "A bound cache and a mask that grows with every token"),
        (Style::Plain, "plain", "Plain run() with a growing cache on the host"),
    ];
    let names = PossibleValuesParser::new(STYLES.map(|(_, name, help)| PossibleValue::new(name).help(help)));
    names.map(|name| STYLES.iter().find(|style| style.1 == name).expect("clap has checked the name").0)
}

/// A batch of prompts of one length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Case {
    pub batch: usize,
    pub prompt_length: usize,
}

impl Case {
    /// Token ids from a seed, a row for each sequence.
    pub fn seeded(self, model: &Model, seed: u64) -> Vec<Vec<u32>> {
        model.seeded_prompt(self.batch, self.prompt_length, seed)
    }
}

impl FromStr for Case {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |(batch, length): (&str, &str)| Some((count(batch).ok()?, count(length).ok()?));
        let sizes = text.split_once(['x', 'X', '×']).and_then(parse);
        let (batch, prompt_length) = sizes.context("write it as BATCHxPROMPT_LENGTH, such as 8x128")?;
        ensure!(batch * prompt_length <= MOST, "the prompts may have at most {MOST} tokens together");
        Ok(Self { batch, prompt_length })
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}x{}", self.batch, self.prompt_length))
    }
}

/// The most tokens of a step, and small enough that products of a few such counts cannot overflow.
const MOST: usize = 1 << 24;

/// Parses a number of things.
pub fn count(text: &str) -> Result<usize> {
    let number = text.trim().parse().ok().filter(|number| (1..=MOST).contains(number));
    number.with_context(|| format!("it must be a whole number from 1 to {MOST}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cases_parse() {
        assert_eq!("8×128".parse::<Case>().unwrap(), Case { batch: 8, prompt_length: 128 });
        for bad in ["8", "0x1", "1x", "1x-2", "1x2x3", "100000x8000"] {
            assert!(bad.parse::<Case>().is_err(), "{bad}");
        }
    }
}
