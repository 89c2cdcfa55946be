//! What the two routes that generate have in common: from a request's events to its choices.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use nibble_generate::reply::{BadField, Delta, Fields, Job, Reader, Stop};
use nibble_generate::{Event, Finish, Generation, Request, Sampling};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::engine::Ticket;
use crate::error::{ApiError, json_response};
use crate::record::{Record, random};
use crate::state::{State, now};

const MOST_CHOICES: usize = 128;
/// Of one body or chunk, in which each takes some hundred bytes of memory.
const MOST_LOGPROBS: usize = 3_000_000;

/// The fields that both routes have, beyond those of `Settings`.
pub struct Common {
    pub choices: usize,
    pub streams: bool,
    streams_usage: bool,
    returns_token_ids: bool,
}

impl Common {
    pub fn read(fields: &mut Fields) -> Result<Self> {
        #[derive(Default, Deserialize)]
        struct StreamOptions {
            include_usage: Option<bool>,
        }
        // None of these can change an answer.
        let labels = ["user", "metadata", "request_id", "safety_identifier", "store", "service_tier"];
        for name in labels.into_iter().chain(["prompt_cache_key", "prompt_cache_retention", "prediction"]) {
            fields.take_json(name);
        }
        let choices = fields.take_within("n", 1, MOST_CHOICES)?.unwrap_or(1);
        fields.take_neutral("best_of", choices)?;
        fields.take_neutral("min_tokens", 0)?;
        // vllm-router adds the last two to every request.
        for name in ["use_beam_search", "no_stop_trim", "return_hidden_states"] {
            fields.take_neutral(name, false)?;
        }
        let options: StreamOptions = fields.take("stream_options")?.unwrap_or_default();
        Ok(Self {
            choices,
            streams: fields.take("stream")?.unwrap_or(false),
            streams_usage: options.include_usage.unwrap_or(false),
            returns_token_ids: fields.take("return_token_ids")?.unwrap_or(false),
        })
    }
}

/// OpenAI's defaults.
pub fn defaults(max_tokens: usize) -> Generation {
    let sampling = Sampling { temperature: 1.0, seed: random(), ..Sampling::default() };
    Generation { sampling, ..Generation::greedy(max_tokens) }
}

/// A request that has been read and checked.
pub struct Plan {
    pub common: Common,
    pub prompts: Vec<Prompt>,
    /// If log-probabilities are wanted: for how many of the likeliest tokens too.
    pub logprobs: Option<usize>,
    pub format: Box<dyn Format>,
}

pub struct Prompt {
    pub job: Job,
    /// The prompt's text, if the answer starts with it.
    pub echo: Option<String>,
    /// For `max_tokens` of 0. A generator draws at least one token, which is then dropped.
    pub drops_answer: bool,
}

impl Plan {
    pub fn check(&self, context: usize) -> Result<()> {
        for length in self.prompts.iter().map(|prompt| prompt.job.prompt.len()) {
            ensure!(length <= context, "the prompt has {length} tokens and the server takes {context}; shorten it");
        }
        let Some(top) = self.logprobs else { return Ok(()) };
        // A stream sends an echo at once, and then holds next to nothing.
        let held_tokens = |Prompt { job, echo, .. }: &Prompt| {
            let answer = job.generation.max_tokens.min(context + 1 - job.prompt.len());
            usize::from(echo.is_some()) * job.prompt.len() + usize::from(!self.common.streams) * answer
        };
        match self.prompts.iter().map(held_tokens).sum::<usize>() * self.common.choices * (top + 1) {
            ..=MOST_LOGPROBS => Ok(()),
            count => Err(BadField::because(
                "logprobs",
                format!("the answer could hold {count}, and the limit is {MOST_LOGPROBS}; lower max_tokens or n"),
            )),
        }
    }
}

/// The JSON of one route.
pub trait Format: Send {
    /// What starts the answer's id, and its `object`.
    fn names(&self) -> (&'static str, &'static str);

    /// A choice's own fields, for a whole answer or a chunk. `None` if there is nothing to send.
    fn choice(&mut self, piece: &Piece) -> Option<Value>;
}

/// A part of one choice, or all of it.
#[derive(Default)]
pub struct Piece {
    pub index: usize,
    pub is_first: bool,
    pub deltas: Vec<Delta>,
    /// With log-probabilities: the tokens, an echoed prompt's among them.
    pub scores: Vec<Score>,
    pub tokens: Vec<u32>,
    pub finish: Option<&'static str>,
    stop: Option<Stop>,
}

pub struct Score {
    pub token: u32,
    /// A prompt's first token has none.
    pub logprob: Option<f64>,
    pub top: Vec<(u32, f64)>,
}

struct Choice {
    reader: Reader,
    /// What has not been sent.
    piece: Piece,
    reused_tokens: usize,
    tokens: usize,
    last_token: Option<Instant>,
    finish: Option<&'static str>,
}

/// A request that the engine has.
pub struct Answer {
    state: Arc<State>,
    record: Arc<Record>,
    ticket: Ticket,
    plan: Plan,
    choices: Vec<Choice>,
    created: u64,
    first_token: Option<Duration>,
    /// Of all choices.
    accepted_drafts: usize,
    rejected_drafts: usize,
    has_failed: bool,
}

impl Answer {
    pub async fn start(state: Arc<State>, record: Arc<Record>, plan: Plan) -> Result<Self, ApiError> {
        let (mut sequences, mut choices) = (Vec::new(), Vec::new());
        for Prompt { job, echo, .. } in &plan.prompts {
            let logprobs = plan.logprobs.is_some();
            for choice in 0..plan.common.choices as u64 {
                let generation =
                    Generation { choice, logprobs, echo: logprobs && echo.is_some(), ..job.generation.clone() };
                let request = Request::generate(job.prompt.clone(), generation);
                sequences.push((Request { top_logprobs: plan.logprobs.unwrap_or(0), ..request }, job.grammar.clone()));
                let mut piece = Piece { index: choices.len(), is_first: true, ..Piece::default() };
                if let Some(text) = echo {
                    piece.deltas.push(Delta::Text(text.clone()));
                    piece.scores.push(Score { token: job.prompt[0], logprob: None, top: Vec::new() });
                }
                let reader = job.reader.clone();
                choices.push(Choice { reader, piece, reused_tokens: 0, tokens: 0, last_token: None, finish: None });
            }
        }
        let ticket = state.queue.add(sequences).await?;
        let (created, (first_token, accepted_drafts, rejected_drafts, has_failed)) = (now(), Default::default());
        Ok(Self {
            state,
            record,
            ticket,
            plan,
            choices,
            created,
            first_token,
            accepted_drafts,
            rejected_drafts,
            has_failed,
        })
    }

    pub async fn respond(mut self) -> Result<Response, ApiError> {
        if self.plan.common.streams {
            let chunks = futures_util::stream::unfold(Some(self), async |answer| {
                let mut answer = answer?;
                let (text, goes_on) = answer.next_chunks().await;
                Some((Ok::<_, Infallible>(text), goes_on.then_some(answer)))
            });
            let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
            return Ok((headers, Body::from_stream(chunks)).into_response());
        }
        while !self.is_complete() {
            self.receive().await?;
        }
        // Long answers with log-probabilities take a while to write, and other streams share this thread.
        Ok(tokio::task::block_in_place(|| {
            let choices = (0..self.choices.len()).filter_map(|index| self.take_choice(index)).collect();
            json_response(&self.envelope(choices, self.usage()))
        }))
    }

    /// Server-sent events, and whether more will come.
    async fn next_chunks(&mut self) -> (String, bool) {
        let mut text = String::new();
        while text.is_empty() && !self.is_complete() {
            let changed = match self.receive().await {
                Ok(changed) => changed,
                Err(error) => return (format!("data: {}\n\ndata: [DONE]\n\n", error.body()), false),
            };
            for index in changed {
                if let Some(choice) = self.take_choice(index) {
                    text += &format!("data: {}\n\n", self.envelope(vec![choice], Value::Null));
                }
            }
        }
        if self.is_complete() {
            if self.plan.common.streams_usage {
                text += &format!("data: {}\n\n", self.envelope(Vec::new(), self.usage()));
            }
            text += "data: [DONE]\n\n";
        }
        (text, !self.is_complete())
    }

    fn is_complete(&self) -> bool {
        self.choices.iter().all(|choice| choice.finish.is_some())
    }

    /// Takes one step's events, and returns the choices that got a token or ended.
    async fn receive(&mut self) -> Result<Vec<usize>, ApiError> {
        let Some(events) = self.ticket.next().await else {
            return Err(ApiError::unavailable("the request was dropped, as the server ends or it was not being read"));
        };
        let mut changed = Vec::new();
        for (index, event) in events {
            let choice = &mut self.choices[index];
            match event {
                // A stop string has ended it, and the engine did not know yet.
                _ if choice.finish.is_some() => {}
                Event::Started { reused_tokens, .. } => choice.reused_tokens = reused_tokens,
                Event::Prompt { token, logprob, top, .. } => choice.piece.scores.push(Score { token, logprob, top }),
                Event::Draft { is_accepted: true, .. } => self.accepted_drafts += 1,
                Event::Draft { is_accepted: false, .. } => self.rejected_drafts += 1,
                Event::Token { token, logprob, top, .. } => {
                    self.add_token(index, Score { token, logprob, top }, false);
                    changed.push(index);
                }
                Event::Finished { answer, .. } => {
                    let is_end = answer.finish == Finish::EndToken;
                    if let Some(&token) = answer.tokens.last().filter(|_| is_end) {
                        let logprob = answer.logprobs.and_then(|all| all.last().copied());
                        self.add_token(index, Score { token, logprob, top: answer.end_top }, true);
                    }
                    self.finish(index, is_end);
                    changed.push(index);
                }
                Event::Failed { error, .. } => {
                    self.has_failed = true;
                    return Err(ApiError::of_answer(error));
                }
            }
        }
        changed.sort_unstable();
        changed.dedup();
        Ok(changed)
    }

    fn prompt_of(&self, index: usize) -> &Prompt {
        &self.plan.prompts[index / self.plan.common.choices]
    }

    fn add_token(&mut self, index: usize, score: Score, is_end: bool) {
        if self.prompt_of(index).drops_answer {
            return self.finish(index, false);
        }
        let (choice, now) = (&mut self.choices[index], Instant::now());
        if let Some(last) = choice.last_token.replace(now) {
            self.state.counts.lock().between_tokens.add(now - last);
        } else if self.first_token.is_none() {
            self.state.counts.lock().first_token.add(*self.first_token.insert(now - self.record.start));
        }
        choice.tokens += 1;
        choice.piece.tokens.push(score.token);
        if !is_end {
            choice.piece.deltas.extend(choice.reader.push(score.token));
        }
        choice.piece.scores.extend(Some(score).filter(|score| score.logprob.is_some()));
        if choice.reader.stop().is_some() {
            self.ticket.cancel(Some(index));
            self.finish(index, true);
        }
    }

    fn finish(&mut self, index: usize, is_end: bool) {
        let Choice { reader, piece, finish: finish @ None, .. } = &mut self.choices[index] else { return };
        piece.deltas.extend(reader.finish());
        piece.stop = reader.stop().cloned();
        *finish = Some(match is_end || piece.stop.is_some() {
            true if reader.has_calls() => "tool_calls",
            true => "stop",
            false => "length",
        });
        piece.finish = *finish;
    }

    /// What has not been sent of a choice.
    fn take_choice(&mut self, index: usize) -> Option<Value> {
        let piece = std::mem::replace(&mut self.choices[index].piece, Piece { index, ..Piece::default() });
        let is_needed = self.plan.common.returns_token_ids || piece.finish.is_some();
        let own = self.plan.format.choice(&piece).or_else(|| is_needed.then(|| json!({"delta": {}})))?;
        let mut choice = json!({"index": index});
        own.as_object().into_iter().flatten().for_each(|(key, value)| choice[key] = value.clone());
        choice["finish_reason"] = piece.finish.into();
        match piece.stop {
            Some(Stop::Text(text)) => choice["stop_reason"] = text.into(),
            Some(Stop::Token(token)) => choice["stop_reason"] = token.into(),
            Some(Stop::Complete) | None => {}
        }
        if self.plan.common.returns_token_ids {
            choice["token_ids"] = piece.tokens.into();
            if piece.is_first {
                choice["prompt_token_ids"] = self.prompt_of(index).job.prompt.clone().into();
            }
        }
        Some(choice)
    }

    fn envelope(&self, choices: Vec<Value>, usage: Value) -> Value {
        let (prefix, object) = self.plan.format.names();
        let (id, model) = (format!("{prefix}-{}", self.record.id), &self.state.config.name);
        let mut envelope = json!({"id": id, "object": object, "created": self.created, "model": model});
        // vLLM has a chat's prompt here.
        if let Some(prompt) = choices.first().and_then(|first| first.get("prompt_token_ids"))
            && self.plan.prompts.len() == 1
        {
            envelope["prompt_token_ids"] = prompt.clone();
        }
        envelope["choices"] = choices.into();
        if !usage.is_null() || self.plan.common.streams_usage {
            envelope["usage"] = usage;
        }
        envelope
    }

    /// The tokens of the prompts, those of them that the cache had, and those of the answers. A prompt counts once.
    fn token_counts(&self) -> (usize, usize, usize) {
        (
            self.plan.prompts.iter().map(|prompt| prompt.job.prompt.len()).sum(),
            self.choices.iter().step_by(self.plan.common.choices).map(|choice| choice.reused_tokens).sum(),
            self.choices.iter().map(|choice| choice.tokens).sum(),
        )
    }

    fn usage(&self) -> Value {
        let (prompt, cached, completion) = self.token_counts();
        json!({
            "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": self.accepted_drafts, "rejected_prediction_tokens": self.rejected_drafts,
            },
        })
    }
}

/// However a request ends, it is counted and logged.
impl Drop for Answer {
    fn drop(&mut self) {
        let unfinished = if self.has_failed { "error" } else { "abort" };
        let mut reasons: Vec<_> = self.choices.iter().map(|choice| choice.finish.unwrap_or(unfinished)).collect();
        let mut counts = self.state.counts.lock();
        for &reason in &reasons {
            *counts.finishes.entry(if reason == "tool_calls" { "stop" } else { reason }).or_default() += 1;
        }
        if self.is_complete() {
            counts.whole_request.add(self.record.start.elapsed());
        }
        reasons.sort_unstable();
        reasons.dedup();
        let (prompt, cached, completion) = self.token_counts();
        let first = self.first_token.map(|time| format!(" first_token={:.3}", time.as_secs_f64())).unwrap_or_default();
        _ = self.record.summary.set(format!(
            "{first} prompt_tokens={prompt} cached_tokens={cached} completion_tokens={completion} finish={}",
            reasons.join(",")
        ));
    }
}
