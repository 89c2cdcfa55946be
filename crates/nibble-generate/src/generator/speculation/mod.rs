//! The drafters that come with the library, and the choice among them.

mod draft_model;
mod ngram;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use draft_model::DraftModel;
pub(super) use ngram::Ngram;
use nibble_onnx::paging::Hidden;

use super::drafter::Drafter;
use super::limits::Limits;
use super::paged::{self, Paged, Role};
use super::request::MOST_DRAFTS;
use crate::model::{Model, MtpHead};
use crate::runtime::{Plugin, Runtime, Setting};

const SHARE_WEIGHTS: &str = "share_weights";

/// Lets a step check drafts of the next tokens. With the option `batch_invariant=1` that changes no bit of an answer.
pub struct Speculation {
    pub source: DraftSource,
    /// How many drafts each sequence gets in a step. With `None`, that follows the acceptance and the load.
    pub drafts: Option<usize>,
}

pub enum DraftSource {
    /// Repeats what followed the text's last tokens when they came before.
    Ngram,
    /// The model's own head for multi-token prediction.
    Mtp,
    /// A smaller model with the same tokens.
    Model(Arc<Model>),
    Own(Box<dyn Drafter>),
}

impl DraftSource {
    /// `ngram`, `mtp`, or a model as for [`Model::open`].
    pub fn named(name: &Path) -> Result<Self> {
        match name.to_str() {
            Some("ngram") => Ok(Self::Ngram),
            Some("mtp") => Ok(Self::Mtp),
            _ => Model::open(name)
                .map(Self::Model)
                .context("the drafter is not ngram or mtp, and cannot be opened as a model"),
        }
    }
}

impl Speculation {
    /// Loads the model and its drafter. Returns with them the most tokens of a sequence.
    pub(super) fn open(
        self,
        runtime: &Runtime,
        plugin: &Plugin,
        model: &Arc<Model>,
        options: &[Setting],
        limits: Limits,
    ) -> Result<(Paged, usize)> {
        let context = limits.check(model.config.context_length)?;
        if let Some(drafts) = self.drafts {
            ensure!((1..=MOST_DRAFTS).contains(&drafts), "a step checks 1 to {MOST_DRAFTS} drafts, not {drafts}");
        }
        let load = |hidden: Option<Hidden<'_>>| {
            let loaded = paged::load(runtime, plugin, model, options, hidden);
            loaded.context("speculation needs a paged cache, and the model cannot be paged")
        };
        let drafts = self.drafts;
        let checks = |drafter: Box<dyn Drafter>| Role::Checks { drafter, drafts };
        let (loaded, role) = match self.source {
            DraftSource::Ngram => (load(None)?, checks(Box::<Ngram>::default())),
            DraftSource::Own(drafter) => (load(None)?, checks(drafter)),
            DraftSource::Model(small) => {
                draft_model::check_tokens(model, &small)?;
                (load(None)?, checks(Box::new(DraftModel::open(runtime, plugin, [model, &small], options, limits)?)))
            }
            DraftSource::Mtp => {
                let MtpHead { model: head, names, hidden } = MtpHead::open(model)?;
                let loaded = load(Some(Hidden { input: None, output: names.model_hidden() }))?;
                // The head finds the model's embedding and lm_head on the device.
                let mut options = passed_on(options);
                options.retain(|option| option.key != SHARE_WEIGHTS);
                options.push(Setting { key: SHARE_WEIGHTS.into(), value: "1".into() });
                let ports = Hidden { input: Some(names.hidden_input()), output: names.own_hidden() };
                let head = paged::load(runtime, plugin, &head, &options, Some(ports));
                let head = Box::new(head.context("the MTP head cannot be paged")?);
                (loaded, Role::ChecksHead { head, hidden, drafts })
            }
        };
        Paged::new(loaded, limits, context, role)
    }
}

/// The options of a drafter's session. Those that name a file or the session itself belong to the model.
fn passed_on(options: &[Setting]) -> Vec<Setting> {
    let is_the_model_s = |option: &&Setting| matches!(&*option.key, "profile" | "stats_file" | "session_tag");
    options.iter().filter(|option| !is_the_model_s(option)).cloned().collect()
}
