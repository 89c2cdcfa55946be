//! Continuous batching on a paged cache, with the host one step ahead of the device.
//!
//! ```text
//! host     schedule 1  schedule 2  wait | account 1  schedule 3  wait | account 2
//! device               run 1 -----------| run 2 ----------------------| run 3 ---
//! ```
//!
//! Step 2 takes the tokens that step 1 draws straight from device memory. If one of those ends its answer, the
//! sequence's part of step 2 is wasted, and its result is dropped.
//!
//! Drafts need the last token on the host, and the step after them needs to know how many were accepted. So around a
//! step with drafts the host and the device take turns, as they do for a grammar or penalties. The host's turn is then
//! kept short: it launches the next step before it hands out the last one's events.

mod buckets;
mod cache;
mod draft_count;
mod memory;
mod mtp;
mod pace;
mod pool;
mod runner;
mod scheduler;
mod speculator;
mod step;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mtp::Mtp;
use nibble_graph::DataType;
use nibble_graph::sample::Settings;
use nibble_onnx::paging::{self, Hidden, Interface};
use runner::{Launched, Runner};
use scheduler::{Budget, Drafts, Scheduler};
use speculator::{Source, Speculator};
use step::Step;

use super::backend::Backend;
use super::drafter::Drafter;
use super::limits::Limits;
use super::request::{Metrics, Progress, RequestId};
use super::sequence::Sequence;
use crate::model::Model;
use crate::runtime::{Plugin, Queue, Runtime, Session, Setting};

/// A step has room for this many rows of logits even if the batch is smaller, so that scoring takes few steps.
const LEAST_ROWS: usize = 256;

/// A paged model that has no cache yet.
pub(super) struct Loaded {
    session: Session,
    queue: Queue,
    interface: Interface,
}

impl Loaded {
    pub fn model(&self) -> &Model {
        &self.session.model
    }
}

/// The error says why the model cannot be paged. `hidden` is for an MTP head, and for the model that it follows.
pub(super) fn load(
    runtime: &Runtime,
    plugin: &Plugin,
    model: &Arc<Model>,
    options: &[Setting],
    hidden: Option<Hidden<'_>>,
) -> Result<Loaded> {
    let signature = &model.signature;
    ensure!(model.embedding.is_none(), "a second graph embeds its tokens");
    ensure!(!signature.grows, "its attention is spelled out");
    let ports = paging::Ports {
        ids: &signature.ids.name,
        positions: signature.positions.as_ref().map(|(port, _)| port.name.as_str()),
        logits: &signature.logits.name,
        is_pruned: signature.pruned || signature.kept_logits.is_some(),
        states: signature.states.iter().map(|state| [state.past.name.as_str(), &state.present]).collect(),
        hidden,
    };
    crate::hub::unshare(model.file.path());
    let (graph, interface) = model.file.paged(&ports)?;
    ensure!(interface.long_positions.is_none() || signature.rotary_switch.is_some(), "its rotary tables change");
    let queue = plugin.queue()?;
    Ok(Loaded { session: Session::rewritten(runtime, plugin, model, Some(&graph), options)?, queue, interface })
}

/// A model's part in speculation.
pub(super) enum Role {
    Plain,
    /// With the number of drafts, if that is fixed.
    Checks {
        drafter: Box<dyn Drafter>,
        drafts: Option<usize>,
    },
    /// The same with its own MTP head, and the type and the width of the hidden states that this takes.
    ChecksHead {
        head: Box<Loaded>,
        hidden: (DataType, usize),
        drafts: Option<usize>,
    },
    /// Its cache takes at most this share of the memory that is left for caches.
    Drafts {
        share: f64,
    },
}

pub(super) struct Paged {
    scheduler: Scheduler,
    speculator: Option<Speculator>,
    /// The step that has been launched and not accounted for.
    ahead: Option<Flight>,
    /// Why there is none, if its launch failed when the events of the step before had yet to be handed out.
    failure: Option<anyhow::Error>,
    runner: Runner,
    waited: Duration,
    /// When the last step's results came.
    finished: Instant,
}

struct Flight {
    step: Step,
    /// For each row, why it could not be set up.
    errors: Vec<Option<anyhow::Error>>,
    launched: Launched,
    /// When its drafts were there.
    started: Instant,
}

impl Paged {
    /// Allocates the cache. Returns with it the most tokens of a sequence, which is less than `context` if the cache
    /// is smaller and the limits leave that open.
    pub fn new(loaded: Loaded, limits: Limits, context: usize, role: Role) -> Result<(Self, usize)> {
        let model = loaded.session.model.clone();
        let prefill_chunk = limits.prefill_chunk.min(limits.batch * context);
        let (rows, has_drafts) =
            (limits.batch.max(LEAST_ROWS), matches!(role, Role::Checks { .. } | Role::ChecksHead { .. }));
        let mut budget = Budget { sequences: limits.batch, prefill_chunk, rows, has_drafts };
        budget.rows = budget.rows.min(budget.most_tokens());
        let (size, context) = memory::divide(&model, limits, budget, context, loaded.queue.free_memory()?, &role)?;
        let switch = loaded.interface.long_positions.and(model.signature.rotary_switch);
        let hidden = if let Role::ChecksHead { hidden, .. } = role { Some(hidden) } else { None };
        let runner = Runner::new(loaded, budget, size, context, hidden)?;
        let scheduler = Scheduler::new(budget, size, switch);
        let speculator = match role {
            Role::Checks { drafter, drafts } => {
                Some(Speculator::new(Source::Texts(drafter), drafts, &runner.session, budget))
            }
            Role::ChecksHead { head, drafts, .. } => {
                let head = Mtp::new(runner.for_head(*head, budget, size)?, size.block_tokens);
                Some(Speculator::new(Source::Head(Box::new(head)), drafts, &runner.session, budget))
            }
            Role::Plain | Role::Drafts { .. } => None,
        };
        let (waited, finished) = (Duration::ZERO, Instant::now());
        Ok((Self { scheduler, speculator, ahead: None, failure: None, runner, waited, finished }, context))
    }

    /// `is_ahead` says that the step before has not been accounted for.
    fn launch(&mut self, is_ahead: bool) -> Result<Option<Flight>> {
        let mut drafts = Drafts::new();
        if let Some(speculator) = &mut self.speculator {
            match &speculator.plan(&self.scheduler.decoding())[..] {
                [] => {}
                _ if is_ahead => return Ok(None),
                wishes => drafts = speculator.draft(wishes)?,
            }
        }
        let started = Instant::now();
        let Some(step) = self.scheduler.schedule(&drafts) else { return Ok(None) };
        let width = self.runner.session.model.signature.logits_width;
        let (mut settings, mut errors, mut data) = (Vec::new(), Vec::new(), Vec::new());
        for rows in step.rows.chunk_by(|before, _| before.draft.is_some()) {
            let sequence = self.scheduler.running(rows[0].id).expect("it has just been scheduled");
            let drafts: Vec<u32> = rows.iter().filter_map(|row| row.draft).collect();
            for own in sequence.rows(rows[0].position, &drafts, width, &mut data) {
                settings.push(*own.as_ref().unwrap_or(&Settings::of(Settings::SKIP)));
                errors.push(own.err());
            }
        }
        let launched = self.runner.launch(&step, &settings, &data)?;
        if let Some(Speculator { source: Source::Head(head), .. }) = &mut self.speculator {
            head.follow(&step, &settings)?;
        }
        Ok(Some(Flight { step, errors, launched, started }))
    }

    fn advance(&mut self) -> Result<Progress> {
        self.failure.take().map_or(Ok(()), Err)?;
        let start = Instant::now();
        let current = match self.ahead.take() {
            Some(flight) => Some(flight),
            None => self.launch(false)?,
        };
        let Some(Flight { step, errors, launched, started }) = current else { return Ok(Progress::default()) };
        self.ahead = self.launch(true)?;
        let waiting = Instant::now();
        let picks = self.runner.finish(launched)?;
        let finished = Instant::now();
        let taken = finished - started.max(std::mem::replace(&mut self.finished, finished));
        self.waited += finished - waiting;

        let mut progress = Progress { events: Vec::new(), is_prefill: step.is_prefill, ..Progress::default() };
        let config = &self.runner.session.model.config;
        for ((row, pick), error) in step.rows.iter().zip(picks).zip(errors) {
            let pick = error.map_or(Ok(pick), Err);
            self.scheduler.account(row, pick, |token| config.ends_text(token), &mut progress.events);
        }
        if let Some(speculator) = &mut self.speculator {
            speculator.time(&step, taken);
            speculator.learn(&progress.events);
        }
        if self.ahead.is_none() {
            match self.launch(false) {
                Ok(flight) => self.ahead = flight,
                Err(error) => self.failure = Some(error),
            }
        }
        Ok(Progress { model_time: start.elapsed(), ..progress })
    }
}

impl Backend for Paged {
    fn session(&self) -> &Session {
        &self.runner.session
    }

    fn add(&mut self, sequence: Sequence) {
        self.scheduler.add(sequence);
    }

    fn cancel(&mut self, id: RequestId) -> bool {
        self.speculator.iter_mut().for_each(|speculator| speculator.drafter().forget(id));
        self.scheduler.remove(id).is_some()
    }

    fn step(&mut self) -> Result<Progress> {
        self.advance().inspect_err(|_| {
            self.ahead = None;
            self.scheduler.restart();
        })
    }

    fn measure(&self, metrics: &mut Metrics) {
        let cache = &self.scheduler.cache;
        (metrics.running, metrics.waiting) = self.scheduler.load();
        (metrics.blocks, metrics.free_blocks) = (cache.size.blocks, cache.free_blocks());
        metrics.block_tokens = cache.size.block_tokens;
        metrics.preemptions = self.scheduler.preemptions;
        metrics.wait_seconds = self.waited.as_secs_f64();
        metrics.drafts = self.speculator.as_ref().map(|speculator| speculator.counts).unwrap_or_default();
    }

    fn prepare(&mut self) -> Result<bool> {
        self.speculator.iter_mut().try_for_each(|speculator| speculator.drafter().warm_up())?;
        self.runner.prepare().map(|()| true)
    }
}
