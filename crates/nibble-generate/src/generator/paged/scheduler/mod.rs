//! Decides which tokens go into the next step. It is plain data, and knows neither a model nor a device.
//!
//! Requests start in the order of their arrival, when there are blocks for their whole prompt. A step gives each
//! decoding sequence its token, and what is left of its budget to the oldest prompts. When the blocks run out, the
//! youngest sequence is preempted: it gives its own back, and later computes them again. So the oldest never waits.
//!
//! A step without prompts may have drafts after a sequence's token. They count as cached only once they are accepted,
//! so no later step is scheduled until they have been checked.

use std::collections::{HashMap, VecDeque};

use anyhow::Result;

use super::cache::{Cache, Holding, Size};
use super::step::{Entry, Row, Step, Token};
use crate::generator::request::{Event, RequestId};
use crate::generator::sequence::Sequence;
use crate::sampling::Pick;

/// Large steps are padded to a multiple of this many tokens, so the scheduler aims at those.
pub(super) const GRAIN: usize = 128;
/// With about this many tokens before it, a token's attention takes as long as its products: Qwen3-8B has 15 GFLOP of
/// products a token and 0.6 MFLOP of attention a key, which runs at two thirds of their speed.
const EVEN_DEPTH: usize = 16_384;
/// Steps with more tokens than this gain a few percent of throughput, and hold the streams up for longer. So while there
/// are streams, they are only for when requests wait.
const SMOOTH_TOKENS: usize = 1024;

/// The guesses of some sequences' next tokens.
pub(super) type Drafts = HashMap<RequestId, Vec<u32>>;

/// What bounds a step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    pub sequences: usize,
    pub prefill_chunk: usize,
    /// Rows of logits; at least one for each sequence.
    pub rows: usize,
    pub has_drafts: bool,
}

impl Budget {
    pub fn most_tokens(&self) -> usize {
        self.prefill_chunk.max(self.sequences - 1 + least_for_prompts(self.prefill_chunk))
    }

    /// The most tokens of a step with drafts, in which each has a row.
    pub fn most_with_drafts(&self) -> usize {
        self.rows.min(self.most_tokens())
    }

    /// How many tokens go to prompts, the first of which has `depth` in the cache. Decoding sequences wait for the
    /// whole step, so it shrinks as a long prompt's tokens get slower.
    fn for_prompts(&self, decoding: usize, depth: usize, others_wait: bool) -> usize {
        if decoding == 0 {
            return self.prefill_chunk;
        }
        let chunk = if others_wait { self.prefill_chunk } else { self.prefill_chunk.min(SMOOTH_TOKENS) };
        let even = chunk * EVEN_DEPTH / (EVEN_DEPTH + depth);
        let total = ((even + GRAIN / 2) / GRAIN * GRAIN).max(GRAIN).min(chunk);
        total.saturating_sub(decoding).max(least_for_prompts(chunk))
    }
}

fn least_for_prompts(chunk: usize) -> usize {
    chunk.div_ceil(4)
}

pub(super) struct Scheduler {
    budget: Budget,
    /// The longest sequence that LongRoPE gives its first tables.
    switch: usize,
    pub cache: Cache,
    /// Both oldest first.
    waiting: VecDeque<Sequence>,
    running: Vec<Running>,
    /// The request that last found no room in the cache.
    blocked: Option<RequestId>,
    pub preemptions: u64,
}

struct Running {
    sequence: Sequence,
    holding: Holding,
    is_long: bool,
    /// The position of the first token for which no step has a row, and the row of the one before it.
    unasked: usize,
    last_row: usize,
    /// How many of its drafts have not been checked.
    unchecked: usize,
}

impl Running {
    /// Whether it has rows in a step that has not been accounted for.
    fn is_in_flight(&self) -> bool {
        self.unasked > self.sequence.needed()
    }

    /// How many tokens it could feed now, a draw that is in flight included.
    fn pending(&self, switch: usize) -> usize {
        let Sequence { tokens, cached, .. } = &self.sequence;
        let known = tokens.len().max(self.unasked).min(self.sequence.longest());
        (if self.is_long { known } else { known.min(switch) }) - cached
    }

    /// How many drafts can follow its next token, if that is one that it has drawn or is drawing.
    fn room_for_drafts(&self, switch: usize) -> usize {
        let Sequence { cached, given, .. } = self.sequence;
        let longest = if self.is_long { self.sequence.longest() } else { self.sequence.longest().min(switch) };
        if cached >= given && self.pending(switch) == 1 { longest - (cached + 1) } else { 0 }
    }
}

impl Scheduler {
    /// The cache must hold the longest sequence.
    pub fn new(budget: Budget, size: Size, switch: Option<usize>) -> Self {
        let (waiting, running, switch) = (VecDeque::new(), Vec::new(), switch.unwrap_or(usize::MAX));
        Self { budget, switch, cache: Cache::new(size), waiting, running, blocked: None, preemptions: 0 }
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.insert(self.waiting.partition_point(|other| other.id < sequence.id), sequence);
    }

    /// Takes a request out, wherever it is.
    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        match self.running.binary_search_by_key(&id, |one| one.sequence.id) {
            Ok(index) => Some(self.stop(index)),
            Err(_) => self.waiting.remove(self.waiting.binary_search_by_key(&id, |one| one.id).ok()?),
        }
    }

    /// How many requests run, and how many wait.
    pub fn load(&self) -> (usize, usize) {
        (self.running.len(), self.waiting.len())
    }

    /// A request that has rows in flight is running, unless it has ended.
    pub fn running(&mut self, id: RequestId) -> Option<&mut Sequence> {
        let index = self.running.binary_search_by_key(&id, |one| one.sequence.id).ok()?;
        Some(&mut self.running[index].sequence)
    }

    /// The running sequences with the most drafts that each can take, unless the next step is likely to have prompts.
    pub fn decoding(&self) -> Vec<(&Sequence, usize)> {
        let may_fit = self.waiting.front().is_some_and(|next| Some(next.id) != self.blocked);
        let may_admit = may_fit && self.running.len() < self.budget.sequences;
        if may_admit || self.running.iter().any(|one| one.unchecked > 0 || one.pending(self.switch) > 1) {
            return Vec::new();
        }
        self.running.iter().map(|one| (&one.sequence, one.room_for_drafts(self.switch))).collect()
    }

    /// Gives a row's result to its sequence and adds the events, unless it has ended or an earlier draft was rejected.
    pub fn account(&mut self, row: &Row, pick: Result<Pick>, ends_text: impl Fn(u32) -> bool, events: &mut Vec<Event>) {
        let Ok(index) = self.running.binary_search_by_key(&row.id, |one| one.sequence.id) else { return };
        let Running { sequence, holding, unasked, unchecked, .. } = &mut self.running[index];
        if row.position > sequence.cached {
            return;
        }
        if let Some(draft) = row.draft {
            let is_accepted = pick.as_ref().is_ok_and(|pick| pick.token == draft as i32);
            let checked = if is_accepted { 1 } else { *unchecked };
            events.extend((0..checked).map(|_| Event::Draft { id: row.id, is_accepted }));
            *unchecked -= checked;
            if is_accepted {
                (sequence.cached, *unasked) = (sequence.cached + 1, *unasked + 1);
                self.cache.accept_draft(holding);
            } else {
                self.cache.reject_drafts(holding);
            }
        }
        if sequence.take(pick, ends_text, events) {
            self.stop(index);
        }
    }

    /// Puts the running sequences back to wait, with their answers so far, and trusts nothing in the cache.
    pub fn restart(&mut self) {
        (0..self.running.len()).rev().for_each(|index| self.requeue(index));
        self.cache = Cache::new(self.cache.size);
    }

    /// The next step, whose tokens count as cached from now on. Of earlier steps only the last may be unaccounted for.
    /// `None` if there is nothing to do before that one is. It takes as many of the drafts as it has room for.
    pub fn schedule(&mut self, drafts: &Drafts) -> Option<Step> {
        if self.running.iter().any(|one| one.unchecked > 0) {
            return None;
        }
        self.make_room()?;
        self.admit();
        let shares = self.shares();
        // A grammar's mask and penalties need the last token on the host.
        let must_wait = |one: &Running| one.sequence.looks_back() && one.unasked > one.sequence.tokens.len();
        if shares.is_empty() || shares.iter().any(|share| must_wait(&self.running[share.0])) {
            return None;
        }
        let mut step = Step { is_prefill: true, ..Step::default() };
        let has_prompts = shares.iter().any(|share| share.1 > 1);
        let mut room = if has_prompts { 0 } else { self.budget.most_with_drafts() - shares.len() };
        for &(index, count) in &shares {
            let one = &mut self.running[index];
            let own = drafts.get(&one.sequence.id).map_or(&[][..], Vec::as_slice);
            let wanted = own.len().min(room).min(one.room_for_drafts(self.switch));
            let taken = self.cache.hold_drafts(&mut one.holding, one.sequence.cached + count, wanted);
            one.enter(count, &own[..taken], &mut step);
            room -= taken;
        }
        // Only now, so that no sequence reads or takes a place that another uses in this step.
        for (index, _) in shares {
            let Running { sequence, holding, .. } = &mut self.running[index];
            self.cache.advance(holding, sequence.cached_tokens());
        }
        Some(step)
    }

    /// Gets each running sequence the blocks for its next token. `None` if that means stopping one that is in flight.
    fn make_room(&mut self) -> Option<()> {
        let mut index = 0;
        while let Some(one) = self.running.get_mut(index) {
            let length = one.sequence.cached + one.pending(self.switch);
            let leaver = if !one.is_long && one.sequence.cached == self.switch && one.sequence.longest() > self.switch {
                // Its keys were rotated with the wrong tables for the length that it now reaches.
                index
            } else if self.cache.grow(&mut one.holding, length) {
                index += 1;
                continue;
            } else {
                self.running.len() - 1
            };
            if self.running[leaver].is_in_flight() {
                return None;
            }
            self.requeue(leaver);
            self.preemptions += 1;
        }
        Some(())
    }

    /// Starts waiting sequences, but no more than the next step can serve: a later one may find its prefix by then.
    fn admit(&mut self) {
        let switch = self.switch;
        let mut backlog: usize = self.running.iter().map(|one| one.pending(switch).saturating_sub(1)).sum();
        while self.running.len() < self.budget.sequences
            && backlog < self.budget.prefill_chunk
            && let Some(next) = self.waiting.front()
        {
            let (unasked, is_long) = (next.needed(), next.needed() > switch);
            // A block is left for each running sequence that will need another.
            let room = |one: &Running| one.holding.blocks.len() * self.cache.size.block_tokens;
            let spare = self.running.iter().filter(|one| room(one) < one.sequence.longest()).count();
            // Its last token runs in any case, for its logits.
            let admitted = self.cache.admit(&next.tokens[..unasked - 1], is_long, next.known(), spare);
            self.blocked = admitted.is_none().then_some(next.id);
            let Some((holding, reused)) = admitted else { break };
            let mut sequence = self.waiting.pop_front().expect("it is the next");
            sequence.start(reused);
            let index = self.running.partition_point(|other| other.sequence.id < sequence.id);
            self.running.insert(index, Running { sequence, holding, is_long, unasked, last_row: 0, unchecked: 0 });
            backlog += self.running[index].pending(switch) - 1;
        }
    }

    /// Which running sequences get how many tokens: first those that have only one.
    fn shares(&self) -> Vec<(usize, usize)> {
        let pending = self.running.iter().map(|one| one.pending(self.switch)).enumerate().filter(|share| share.1 > 0);
        let (mut shares, prompts): (Vec<_>, Vec<_>) = pending.partition(|share| share.1 == 1);
        let depth = prompts.first().map_or(0, |share| self.running[share.0].sequence.cached);
        let mut tokens = self.budget.for_prompts(shares.len(), depth, !self.waiting.is_empty());
        let mut rows = self.budget.rows - shares.len();
        for (index, pending) in prompts {
            let Running { sequence: Sequence { cached, .. }, holding, unasked, .. } = &self.running[index];
            let without_rows = unasked - 1 - cached;
            let count = pending.min(tokens).min(without_rows + rows);
            let count = holding.next_stop().map_or(count, |stop| count.min(stop - cached));
            if count > 0 {
                shares.push((index, count));
                tokens -= count;
                rows -= count.saturating_sub(without_rows);
            }
        }
        shares
    }

    fn stop(&mut self, index: usize) -> Sequence {
        let Running { sequence, holding, .. } = self.running.remove(index);
        self.cache.release(holding, sequence.cached_tokens());
        sequence
    }

    fn requeue(&mut self, index: usize) {
        let sequence = self.stop(index);
        self.add(sequence);
    }
}

impl Running {
    /// Puts its next `count` tokens into a step, and drafts for which it holds room.
    fn enter(&mut self, count: usize, drafts: &[u32], step: &mut Step) {
        let Self { sequence, holding, .. } = self;
        let (past, first) = (sequence.cached, step.tokens.len());
        sequence.cached += count;
        let token = |at: usize| sequence.tokens.get(at).map_or(Token::Drawn(self.last_row), |&id| Token::Known(id));
        step.tokens.extend((past..sequence.cached).map(token).chain(drafts.iter().copied().map(Token::Known)));
        step.is_prefill &= past < sequence.given;
        let mut states = holding.draft_slots.iter().chain(&holding.slot).copied();
        let (state_to, earlier_states) = (states.next(), states.collect());
        let state_from = holding.snapshot.or(state_to).filter(|_| past > 0);
        let (count, blocks, is_long) = (count + drafts.len(), holding.blocks.clone(), self.is_long);
        let (id, next) = (sequence.id, sequence.tokens.get(past + count).copied());
        step.entries.push(Entry { id, past, count, next, blocks, is_long, state_from, state_to, earlier_states });
        let mut unasked_drafts = drafts.iter().copied();
        for position in self.unasked..=past + count {
            let (token, draft) = (first + position - 1 - past, unasked_drafts.next());
            self.last_row = step.rows.len();
            step.rows.push(Row { token, id, position, draft });
        }
        (self.unasked, self.unchecked) = (self.unasked.max(sequence.cached + 1), drafts.len());
    }
}

#[cfg(test)]
mod tests;
