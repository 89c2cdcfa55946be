//! Gets a step's drafts from a drafter, and learns from what becomes of them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::buckets;
use super::draft_count::Acceptance;
use super::mtp::Mtp;
use super::pace::{Kind, Pace, Ratios};
use super::scheduler::{Budget, Drafts};
use super::step::Step;
use crate::generator::drafter::{Drafter, Offer, Text};
use crate::generator::request::{DraftCounts, Event, MOST_DRAFTS, RequestId};
use crate::generator::sequence::Sequence;
use crate::generator::step_time;
use crate::model::Model;
use crate::runtime::Session;

pub(super) enum Source {
    /// It sees only the texts.
    Texts(Box<dyn Drafter>),
    /// It also follows every step of the model.
    Head(Box<Mtp>),
}

pub(super) struct Speculator {
    pub source: Source,
    model: Arc<Model>,
    /// The drafts of each sequence, if they are not to follow the acceptance.
    fixed: Option<usize>,
    acceptance: Acceptance,
    /// By a step's tokens, for every number that a step with drafts may have: those with the padding, and the estimate
    /// of their time in microseconds.
    estimates: Vec<(usize, f64)>,
    /// Whether times are measured. The emulator's say nothing of a GPU, so there the estimates stand.
    measures: bool,
    pace: Pace,
    drafter_pace: Ratios,
    /// For each sequence with drafts in flight, the grade of its first, and how many have been accepted.
    unchecked: HashMap<RequestId, (usize, usize)>,
    pub counts: DraftCounts,
}

/// The drafts to get for a sequence.
pub(super) struct Wish<'a> {
    sequence: &'a Sequence,
    count: usize,
    grade: usize,
}

fn microseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

impl Speculator {
    pub fn new(source: Source, fixed: Option<usize>, session: &Session, budget: Budget) -> Self {
        let (model, measures) = (session.model.clone(), !session.device.is_emulated());
        let sizes: Vec<usize> = buckets::all(budget).iter().map(|bucket| bucket.tokens).collect();
        let padded = |tokens| sizes.iter().copied().filter(|&size| size >= tokens).min().unwrap_or(tokens);
        let estimate = |tokens| (tokens, step_time::microseconds(&model, tokens));
        let estimates = (0..=budget.most_with_drafts()).map(padded).map(estimate).collect();
        let (acceptance, pace, drafter_pace, unchecked, counts) = Default::default();
        Self { source, model, fixed, acceptance, estimates, measures, pace, drafter_pace, unchecked, counts }
    }

    pub fn drafter(&mut self) -> &mut dyn Drafter {
        match &mut self.source {
            Source::Texts(drafter) => &mut **drafter,
            Source::Head(head) => &mut **head,
        }
    }

    /// Which of the next step's sequences should get drafts. Each comes with the most that it can take.
    pub fn plan<'a>(&mut self, sequences: &[(&'a Sequence, usize)]) -> Vec<Wish<'a>> {
        let room = self.estimates.len().saturating_sub(sequences.len() + 1);
        if sequences.is_empty() || room == 0 {
            return Vec::new();
        }
        // Drafts are weighed against the step without them, so that one is measured first.
        let plain = Kind { tokens: self.estimates[sequences.len()].0, has_drafts: false };
        if self.fixed.is_none() && self.measures && self.pace.measured(plain).is_none() {
            return Vec::new();
        }
        let offer = |&(sequence, most): &(&Sequence, usize)| {
            let offer = self.drafter().offer(Text(sequence));
            Offer { count: offer.count.min(most).min(self.fixed.unwrap_or(MOST_DRAFTS)), ..offer }
        };
        let offers: Vec<Offer> = sequences.iter().map(offer).collect();
        let drafter_ratio = self.drafter_pace.median().unwrap_or(self.pace.ratio(plain));
        let drafting = self.drafter().microseconds(sequences.len()) * drafter_ratio;
        let states = self.for_states(sequences.iter().map(|(sequence, _)| sequence.cached));
        let time = |drafts: usize, deepest: usize| {
            let (tokens, estimate) = self.estimates[sequences.len() + drafts];
            (estimate + states) * self.pace.ratio(Kind { tokens, has_drafts: drafts > 0 }) + deepest as f64 * drafting
        };
        let counts = match self.fixed {
            // As if drafts took no time: all that are offered, with the room dealt evenly.
            Some(_) => Acceptance::default().best_counts(&offers, room, |_, _| 1.0),
            None => self.acceptance.best_counts(&offers, room, time),
        };
        let wishes = sequences.iter().zip(counts).zip(offers);
        let wishes = wishes.map(|((&(sequence, _), count), offer)| Wish { sequence, count, grade: offer.grade });
        wishes.filter(|wish| wish.count > 0).collect()
    }

    /// No step may be in flight.
    pub fn draft(&mut self, wishes: &[Wish<'_>]) -> Result<Drafts> {
        let wanted: Vec<_> = wishes.iter().map(|wish| (Text(wish.sequence), wish.count)).collect();
        let deepest = wishes.iter().map(|wish| wish.count).max().unwrap_or(0);
        let (estimate, start) = (deepest as f64 * self.drafter().microseconds(wanted.len()), Instant::now());
        let drafts = self.drafter().draft(&wanted)?;
        if self.measures && estimate > 0.0 {
            self.drafter_pace.note(microseconds(start.elapsed()) / estimate);
        }
        ensure!(drafts.len() == wanted.len(), "the drafter answered for {} of {} texts", drafts.len(), wanted.len());
        self.unchecked = wishes.iter().map(|wish| (wish.sequence.id, (wish.grade, 0))).collect();
        let (config, vocabulary) = (&self.model.config, self.model.vocabulary());
        let usable = |(wish, drafts): (&Wish<'_>, Vec<u32>)| {
            // No token follows an end token, so it gains nothing as a draft.
            let can_be_fed =
                |token: &u32| (*token as usize) < vocabulary && (wish.sequence.ignore_end || !config.ends_text(*token));
            (wish.sequence.id, drafts.into_iter().take(wish.count).take_while(can_be_fed).collect())
        };
        Ok(wishes.iter().zip(drafts).map(usable).collect())
    }

    fn for_states(&self, lengths: impl ExactSizeIterator<Item = usize>) -> f64 {
        let sequences = lengths.len();
        step_time::for_states(&self.model, sequences, lengths.sum::<usize>() / sequences.max(1))
    }

    /// Takes note of the time by which a step has put off the next, without the drafter's.
    pub fn time(&mut self, step: &Step, taken: Duration) {
        let drafts = step.rows.iter().filter(|row| row.draft.is_some()).count();
        let has_prompts = step.is_prefill || step.tokens.len() > step.entries.len() + drafts;
        if let Some(&(tokens, estimate)) =
            self.estimates.get(step.tokens.len()).filter(|_| self.measures && !has_prompts)
        {
            let states = self.for_states(step.entries.iter().map(|entry| entry.past));
            self.pace.note(Kind { tokens, has_drafts: drafts > 0 }, microseconds(taken) / (estimate + states));
        }
    }

    /// Takes note of a step's events.
    pub fn learn(&mut self, events: &[Event]) {
        self.acceptance.end_step();
        for event in events {
            match *event {
                Event::Draft { id, is_accepted } => {
                    self.counts.proposed += 1;
                    let Some((grade, place)) = self.unchecked.remove(&id) else { continue };
                    self.acceptance.note(grade.saturating_add(place), is_accepted);
                    match is_accepted {
                        true => self.counts.accepted_at[place] += 1,
                        false => self.counts.rejected_at[place] += 1,
                    }
                    self.unchecked.extend(is_accepted.then_some((id, (grade, place + 1))));
                }
                Event::Finished { id, .. } | Event::Failed { id, .. } => self.drafter().forget(id),
                Event::Started { .. } | Event::Prompt { .. } | Event::Token { .. } => {}
            }
        }
    }
}
