//! Answers many requests on one model.

mod backend;
mod drafter;
mod grouped;
mod limits;
mod paged;
mod request;
mod sequence;
mod speculation;
mod step_time;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use backend::Backend;
pub use drafter::{Drafter, Offer, Text};
use grouped::Grouped;
pub use limits::Limits;
use paged::{Paged, Role};
pub use request::{
    Answer, DraftCounts, Event, Finish, Generation, MOST_DRAFTS, MOST_TOP_LOGPROBS, Metrics, Progress, Request,
    RequestId, Task,
};
use sequence::Sequence;
use speculation::Ngram;
pub use speculation::{DraftSource, Speculation};

use crate::model::Model;
use crate::observer;
use crate::runtime::{Plugin, Runtime, Session, Setting};
use crate::sampling::Constraint;

/// Owns a session and its cache, and generates or scores the answers to requests.
///
/// [`add`](Self::add) requests at any time, and call [`step`](Self::step) until it [is idle](Self::is_idle). A request
/// draws from a random stream of its own, so with the option `batch_invariant=1` its answer does not depend on the
/// others. A generator can move to another thread.
pub struct Generator {
    backend: Box<dyn Backend>,
    context: usize,
    added: u64,
    /// The requests that have not ended.
    open: HashMap<RequestId, Open>,
    totals: Metrics,
    step_seconds: f64,
}

struct Open {
    prompt_tokens: usize,
    generates: bool,
}

impl Generator {
    /// Loads a model on Nibble with a paged cache, which is allocated now, for continuous batching. A model that cannot
    /// be paged runs as with [`new`](Self::new), and the observer gets a note with the reason.
    pub fn open(
        runtime: &Runtime,
        plugin: &Plugin,
        model: &Arc<Model>,
        options: &[Setting],
        limits: Limits,
    ) -> Result<Self> {
        Self::open_as(runtime, plugin, model, options, limits, Role::Plain)
    }

    /// As [`open`](Self::open), and if the model is paged, with as many drafts from [`DraftSource::Ngram`] as pay.
    pub fn serving(
        runtime: &Runtime,
        plugin: &Plugin,
        model: &Arc<Model>,
        options: &[Setting],
        limits: Limits,
    ) -> Result<Self> {
        let role = Role::Checks { drafter: Box::<Ngram>::default(), drafts: None };
        Self::open_as(runtime, plugin, model, options, limits, role)
    }

    fn open_as(
        runtime: &Runtime,
        plugin: &Plugin,
        model: &Arc<Model>,
        options: &[Setting],
        limits: Limits,
        role: Role,
    ) -> Result<Self> {
        let context = limits.check(model.config.context_length)?;
        let unpaged = || Self::new(Session::nibble(runtime, plugin, model, options)?, limits);
        if limits.lasting_cache.is_some() {
            return unpaged();
        }
        match paged::load(runtime, plugin, model, options, None) {
            Ok(loaded) => Paged::new(loaded, limits, context, role).map(|(paged, context)| Self::on(paged, context)),
            // One sequence loses too little to be worth a note.
            Err(_) if limits.batch == 1 => unpaged(),
            Err(reason) => unpaged().inspect(|_| {
                observer::note(format!("requests run in static batches, as the model cannot be paged: {reason:#}"));
            }),
        }
    }

    /// As [`open`](Self::open), but with a speculation the model must be paged, and a lasting cache is a paged one of
    /// that size.
    pub fn speculating(
        runtime: &Runtime,
        plugin: &Plugin,
        model: &Arc<Model>,
        options: &[Setting],
        limits: Limits,
        speculation: Option<Speculation>,
    ) -> Result<Self> {
        let Some(speculation) = speculation else { return Self::open(runtime, plugin, model, options, limits) };
        let limits = match limits.lasting_cache {
            Some(tokens) => Limits { batch: 1, context: Some(tokens), lasting_cache: None, ..limits },
            None => limits,
        };
        speculation.open(runtime, plugin, model, options, limits).map(|(paged, context)| Self::on(paged, context))
    }

    /// Runs a session of any provider as it is, in static batches. A lasting cache is allocated now, and any other when
    /// its sequences start.
    pub fn new(session: Session, limits: Limits) -> Result<Self> {
        let context = limits.check(session.model.config.context_length)?;
        Ok(Self::on(Grouped::new(session, limits)?, context))
    }

    fn on(backend: impl Backend + 'static, context: usize) -> Self {
        let (added, open, totals, step_seconds) = Default::default();
        Self { backend: Box::new(backend), context, added, open, totals, step_seconds }
    }

    /// Makes the plan, the kernels and the graph of every step that a paged model can take, so that no request waits
    /// for one. Static batches have too many shapes for that, and only get the kernels of one short request.
    pub fn warm_up(&mut self) -> Result<()> {
        if !self.backend.prepare()? {
            let request = Request::generate(vec![0], Generation { ignore_end: true, ..Generation::greedy(2) });
            let totals = self.totals;
            self.answer(request, |_| Ok(()))?;
            self.totals = totals;
        }
        Ok(())
    }

    /// For its model and its statistics.
    pub fn session(&self) -> &Session {
        self.backend.session()
    }

    /// The most tokens of a sequence, not counting the answer's last.
    pub fn context(&self) -> usize {
        self.context
    }

    pub fn metrics(&self) -> Metrics {
        let mut metrics = self.totals;
        self.backend.measure(&mut metrics);
        Metrics { host_seconds: self.step_seconds - metrics.wait_seconds, ..metrics }
    }

    /// Queues a request, or refuses it and changes nothing.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        self.queue(request, None)
    }

    /// As [`add`](Self::add), for an answer that keeps to a constraint.
    pub fn add_constrained(&mut self, request: Request, constraint: Box<dyn Constraint>) -> Result<RequestId> {
        ensure!(matches!(request.task, Task::Generate(_)), "an answer that is given cannot be constrained");
        self.queue(request, Some(constraint))
    }

    fn queue(&mut self, request: Request, constraint: Option<Box<dyn Constraint>>) -> Result<RequestId> {
        request.check(&self.session().model)?;
        let scored = if let Task::Score(answer) = &request.task { Some(answer.len() - 1) } else { None };
        let (length, context) = (request.prompt.len() + scored.unwrap_or(0), self.context);
        ensure!(length <= context, "{length} tokens do not fit into the context of {context}");
        let id = RequestId(self.added);
        self.added += 1;
        self.open.insert(id, Open { prompt_tokens: request.prompt.len(), generates: scored.is_none() });
        self.backend.add(Sequence::new(id, request, constraint, context));
        Ok(id)
    }

    /// Drops a request, which gets no more events. Returns false if it has ended already.
    pub fn cancel(&mut self, id: RequestId) -> bool {
        self.open.remove(&id);
        self.backend.cancel(id)
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    /// Returns the events of one run of the model, or nothing if the generator is idle. On a paged model the next run
    /// is already under way by then, so the device stays busy if the caller is back before that ends.
    ///
    /// After an error no request is lost. Those that were running wait again, with their answers so far, so the caller
    /// may cancel some and go on.
    pub fn step(&mut self) -> Result<Progress> {
        if self.is_idle() {
            return Ok(Progress::default());
        }
        let start = Instant::now();
        let progress = self.backend.step();
        progress.iter().flat_map(|progress| &progress.events).for_each(|event| self.count(event));
        self.totals.steps += 1;
        self.step_seconds += start.elapsed().as_secs_f64();
        progress
    }

    fn count(&mut self, event: &Event) {
        match event {
            Event::Started { id, reused_tokens } => {
                self.totals.prompt_tokens += self.open[id].prompt_tokens as u64;
                self.totals.reused_tokens += *reused_tokens as u64;
            }
            Event::Prompt { .. } | Event::Draft { .. } => {}
            Event::Token { id, .. } => self.totals.generated_tokens += u64::from(self.open[id].generates),
            Event::Finished { id, answer } => {
                let generates = self.open.remove(id).is_some_and(|open| open.generates);
                self.totals.generated_tokens += u64::from(generates && answer.finish == Finish::EndToken);
            }
            Event::Failed { id, .. } => _ = self.open.remove(id),
        }
    }

    /// Adds a request to an idle generator and steps until it ends. `on_token` gets each token of the text.
    pub fn answer(&mut self, request: Request, mut on_token: impl FnMut(u32) -> Result<()>) -> Result<Answer> {
        ensure!(self.is_idle(), "other requests are under way, and their events would be lost");
        let id = self.add(request)?;
        let mut run = || {
            loop {
                for event in self.step()?.events {
                    match event {
                        Event::Started { .. } | Event::Prompt { .. } | Event::Draft { .. } => {}
                        Event::Token { token, .. } => on_token(token)?,
                        Event::Finished { answer, .. } => return Ok(answer),
                        Event::Failed { error, .. } => return Err(error),
                    }
                }
            }
        };
        run().inspect_err(|_| _ = self.cancel(id))
    }
}
