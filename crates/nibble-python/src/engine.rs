//! One model that several calls share, from one thread or many. Whichever call polls runs a step for all of them, and
//! leaves the others their news.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nibble_generate::reply::{Delta, Fields, Frontend, Settings};
use nibble_generate::rollout::{Planner, Repeats, Rollouts, Update};
use nibble_generate::runtime::{Plugin, Runtime, Setting};
use nibble_generate::{Generation, Generator, Limits, Model, RequestId, Speculation, Tokenizer};
use parking_lot::FairMutex;
use serde_json::{Value, json};

const DEFAULT_TOKENS: usize = 256;
/// After this, a poll returns even without news.
const PATIENCE: Duration = Duration::from_millis(50);

pub struct Engine {
    frontend: Frontend,
    /// `None` once it is closed. A thread that polls asks for it again at once, so an unfair lock would keep others out.
    state: FairMutex<Option<State>>,
}

struct State {
    rollouts: Rollouts,
    /// The call of each answer that is under way, and the answer's number there.
    owners: HashMap<RequestId, (u64, usize)>,
    calls: HashMap<u64, Call>,
}

#[derive(Default)]
struct Call {
    answers: usize,
    repeats: Repeats,
    news: Vec<(usize, Update)>,
}

impl Engine {
    pub fn open(
        runtime: &Runtime,
        plugin: &Plugin,
        model: Arc<Model>,
        options: &[Setting],
        limits: Limits,
        speculation: Option<Speculation>,
    ) -> Result<Self> {
        let tokenizer = Tokenizer::exists_for(&model).then(|| Tokenizer::open(&model, false)).transpose()?;
        let rollouts = Rollouts::new(Generator::speculating(runtime, plugin, &model, options, limits, speculation)?);
        let state = State { rollouts, owners: HashMap::new(), calls: HashMap::new() };
        Ok(Self { frontend: Frontend::new(model, tokenizer), state: FairMutex::new(Some(state)) })
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        work(self.state.lock().as_mut().context("the model is closed")?)
    }

    pub fn add(&self, call: u64, row: &str, raw: bool, scores: bool) -> Result<usize> {
        let (mut fields, mut defaults) = (Fields::new(serde_json::from_str(row)?), Generation::greedy(DEFAULT_TOKENS));
        // The seed is the call's and not the row's, so a prompt that the call repeats gets different answers.
        defaults.sampling.seed = Settings::take_seed(&mut fields)?.unwrap_or_default();
        let mut planner = Planner::new(&self.frontend, defaults);
        (planner.is_raw, planner.scores) = (raw, scores);
        planner.repeats =
            self.with_state(|state| Ok(std::mem::take(&mut state.calls.entry(call).or_default().repeats)))?;
        // Without the lock, as a long prompt or a schema takes a while.
        let rollouts = planner.plan(&mut fields)?;
        fields.finish()?;
        self.with_state(|state| {
            let (own, count) = (state.calls.entry(call).or_default(), rollouts.len());
            own.repeats = planner.repeats;
            for rollout in rollouts {
                state.owners.insert(state.rollouts.add(rollout)?, (call, own.answers));
                own.answers += 1;
            }
            Ok(count)
        })
    }

    /// A list of pairs: an answer's number, and a piece of its text or all of it as an object.
    pub fn poll(&self, call: u64, streams: bool) -> Result<String> {
        let (start, mut news) = (Instant::now(), Vec::new());
        while news.is_empty() && start.elapsed() < PATIENCE {
            for (number, update) in self.with_state(|state| state.advance(call))? {
                match update {
                    Update::Delta(Delta::Text(text)) if streams => news.push((number, Value::from(text))),
                    Update::Delta(_) => {}
                    Update::Ended(outcome) => {
                        let mut answer = serde_json::to_value(&outcome)?;
                        answer["prompt_tokens"] = outcome.prompt_tokens.into();
                        answer["reused_tokens"] = outcome.reused_tokens.into();
                        answer["accepted_drafts"] = outcome.accepted_drafts.into();
                        answer["rejected_drafts"] = outcome.rejected_drafts.into();
                        news.push((number, answer));
                    }
                    Update::Failed(error) => bail!(error),
                }
            }
        }
        Ok(json!(news).to_string())
    }

    pub fn end(&self, call: u64) {
        if let Some(state) = self.state.lock().as_mut() {
            state.calls.remove(&call);
            state.owners.extract_if(|_, (owner, _)| *owner == call).for_each(|(id, _)| state.rollouts.cancel(id));
        }
    }

    pub fn statistics(&self) -> Result<String> {
        self.with_state(|state| Ok(serde_json::to_string(&state.rollouts.generator().session().stats()?)?))
    }

    pub fn close(&self) {
        *self.state.lock() = None;
    }
}

impl State {
    /// The call's news, after a step if it has none yet.
    fn advance(&mut self, call: u64) -> Result<Vec<(usize, Update)>> {
        if self.calls.entry(call).or_default().news.is_empty() {
            for (id, update) in self.rollouts.step()?.updates {
                let (owner, number) = self.owners[&id];
                if !matches!(update, Update::Delta(_)) {
                    self.owners.remove(&id);
                }
                self.calls.entry(owner).or_default().news.push((number, update));
            }
        }
        Ok(std::mem::take(&mut self.calls.entry(call).or_default().news))
    }
}
