//! Random requests and cancellations, one step ahead of a mock device whose logits are a hash of all that it reads.

use std::collections::{BTreeMap, HashSet};

use fastrand::Rng;
use nibble_graph::sample::random_at;

use super::*;
use crate::generator::paged::buckets;
use crate::generator::request::{Generation, MOST_DRAFTS, Request, Task};
use crate::sampling::Sampling;

const VOCABULARY: u64 = 12;
const END: u32 = 0;
const CONTEXT: usize = 40;
const REQUESTS: u64 = 24;

fn hash(tokens: &[u32], is_long: bool) -> u64 {
    tokens.iter().fold(u64::from(is_long), |hash, &token| random_at(hash, u64::from(token) + 1))
}

/// The answer without a cache or a batch.
fn expected(request: &Request, switch: usize) -> Vec<u32> {
    let how = match &request.task {
        Task::Generate(how) => how,
        Task::Score(answer) => return answer.clone(),
    };
    let mut tokens = request.prompt.clone();
    loop {
        tokens.push((hash(&tokens, tokens.len() > switch) % VOCABULARY) as u32);
        let answer = &tokens[request.prompt.len()..];
        if answer.last() == Some(&END) || answer.len() == how.max_tokens || tokens.len() > CONTEXT {
            return answer.to_vec();
        }
    }
}

fn random_request(random: &mut Rng) -> Request {
    // Mostly one token, so that prompts often share their starts.
    let mut tokens = |most| (0..random.usize(1..=most)).map(|_| 1 + u32::from(random.u8(..8) == 0)).collect::<Vec<_>>();
    let (prompt, answer) = (tokens(28), tokens(8));
    let sampling = Sampling { presence_penalty: f32::from(random.u8(..8) == 0), ..Sampling::default() };
    match random.u8(..8) {
        0 => Request::score(prompt, answer),
        kind => Request::generate(
            prompt,
            Generation { sampling, echo: kind == 1, ..Generation::greedy(random.usize(1..30)) },
        ),
    }
}

/// A row of the cache, and a state, hold the hash of their sequence up to there.
struct Device {
    size: Size,
    rows: Vec<u64>,
    states: Vec<u64>,
    drawn: Vec<u32>,
}

impl Device {
    /// The hash that each row of logits sees. It checks that every key and state that a token reads is its own.
    fn run(&mut self, step: &Step) -> Vec<u64> {
        let block_tokens = self.size.block_tokens;
        let place = |entry: &Entry, at: usize| entry.blocks[at / block_tokens] * block_tokens + at % block_tokens;
        let mut written = HashSet::new();
        for entry in &step.entries {
            assert!(
                entry.count > 0 && (entry.past..entry.past + entry.count).all(|at| written.insert(place(entry, at)))
            );
            let others = || step.entries.iter().filter(|other| !std::ptr::eq(*other, entry));
            assert_eq!(entry.state_to.is_some(), self.size.slots > 0);
            for slot in entry.state_to.iter().chain(&entry.earlier_states) {
                assert!(others().all(|own| {
                    own.state_from.iter().chain(&own.state_to).chain(&own.earlier_states).all(|other| other != slot)
                }));
            }
            assert!(entry.earlier_states.iter().all(|&slot| ![entry.state_from, entry.state_to].contains(&Some(slot))));
        }
        let (mut tokens, mut hashes) = (step.tokens.iter(), Vec::new());
        for entry in &step.entries {
            assert!((0..entry.past).all(|at| !written.contains(&place(entry, at))), "a step reads only earlier ones");
            let mut hash = u64::from(entry.is_long);
            for at in 0..entry.past {
                let row = self.rows[place(entry, at)];
                hash = (1..=VOCABULARY)
                    .map(|token| random_at(hash, token))
                    .find(|&next| next == row)
                    .expect("its own key");
            }
            if entry.state_to.is_some() {
                assert_eq!(entry.state_from.map(|slot| self.states[slot]), (entry.past > 0).then_some(hash));
            }
            for (at, token) in (entry.past..entry.past + entry.count).zip(&mut tokens) {
                let token = match *token {
                    Token::Known(token) => token,
                    Token::Drawn(row) => self.drawn[row],
                };
                hash = random_at(hash, u64::from(token) + 1);
                self.rows[place(entry, at)] = hash;
                hashes.push(hash);
            }
            let slots = entry.state_to.iter().chain(&entry.earlier_states);
            slots.zip(hashes.iter().rev()).for_each(|(&slot, &hash)| self.states[slot] = hash);
        }
        assert_eq!(hashes.len(), step.tokens.len());
        let seen: Vec<u64> = step.rows.iter().map(|row| hashes[row.token]).collect();
        self.drawn = seen.iter().map(|hash| (hash % VOCABULARY) as u32).collect();
        seen
    }
}

/// How often each rare thing happened, by whether the model is a hybrid.
#[derive(Debug, Default)]
struct Seen {
    reused: usize,
    preempted: u64,
    cancelled: usize,
    ahead: usize,
    accepted: usize,
    rejected: usize,
}

/// For most sequences, their right next tokens with a few wrong ones among them.
fn random_drafts(scheduler: &Scheduler, switch: usize, random: &mut Rng) -> Drafts {
    let draft = |(sequence, _): (&Sequence, usize)| {
        let mut tokens = sequence.tokens.clone();
        for _ in 0..random.usize(..=MOST_DRAFTS) {
            let right = hash(&tokens, tokens.len() > switch) % VOCABULARY;
            tokens.push(if random.u8(..4) == 0 { random.u64(..VOCABULARY) } else { right } as u32);
        }
        (sequence.id, tokens.split_off(sequence.tokens.len()))
    };
    scheduler.decoding().into_iter().map(draft).collect()
}

fn simulate(seed: u64, seen: &mut [Seen; 2]) {
    let mut random = Rng::with_seed(seed);
    let (block_tokens, sequences) = (random.usize(1..6), random.usize(1..8));
    let slots = if random.bool() { random.usize(2..12) } else { 0 };
    let size = Size {
        block_tokens,
        blocks: (CONTEXT + random.usize(..40)).div_ceil(block_tokens),
        slots,
        is_recurrent: slots > 0,
    };
    let (prefill_chunk, has_drafts) = (random.usize(1..40), random.bool());
    let budget = Budget { sequences, prefill_chunk, rows: sequences + random.usize(..12), has_drafts };
    let switch = if random.u8(..3) == 0 { random.usize(1..=CONTEXT) } else { usize::MAX };
    let (mut scheduler, buckets) = (Scheduler::new(budget, size, Some(switch)), buckets::all(budget));
    let mut device =
        Device { size, rows: vec![0; size.blocks * block_tokens], states: vec![0; slots], drawn: Vec::new() };
    let (seen, mut open, mut added) = (&mut seen[usize::from(slots > 0)], BTreeMap::new(), 0);
    let mut flight: Option<(Step, Vec<u64>)> = None;
    // The oldest request, and how many turns it has been that.
    let mut oldest = (RequestId(0), 0);

    while added < REQUESTS || !open.is_empty() {
        if added < REQUESTS && random.bool() {
            let request = random_request(&mut random);
            scheduler.add(Sequence::new(RequestId(added), request.clone(), None, CONTEXT));
            open.insert(RequestId(added), request);
            added += 1;
        }
        if random.u8(..16) == 0 {
            let id = RequestId(random.u64(..REQUESTS));
            seen.cancelled += usize::from(open.contains_key(&id));
            assert_eq!(scheduler.remove(id).is_some(), open.remove(&id).is_some());
        }
        if random.u16(..400) == 0 {
            scheduler.restart();
            (flight, oldest.1) = (None, 0);
        }
        let first = open.keys().next().copied().unwrap_or(RequestId(added));
        oldest = (first, if first == oldest.0 && !open.is_empty() { oldest.1 + 1 } else { 0 });
        // At worst it waits for the running ones to end, and runs twice, a token for every two turns.
        assert!(oldest.1 <= 2 * CONTEXT * (sequences + 2), "seed {seed}: a request starves");

        let next = match (has_drafts && random.bool(), &flight) {
            (false, _) => scheduler.schedule(&Drafts::new()),
            (true, None) => scheduler.schedule(&random_drafts(&scheduler, switch, &mut random)),
            (true, Some(_)) => None,
        };
        scheduler.cache.assert_held(scheduler.running.iter().map(|one| &one.holding));
        assert!(next.is_some() || flight.is_some() || open.is_empty(), "seed {seed}: nothing moves");
        assert_eq!(scheduler.load().0 + scheduler.load().1, open.len());
        let next = next.map(|step| {
            let bucket = buckets.iter().find(|bucket| bucket.holds(&step)).expect("every step has a bucket");
            assert_eq!(bucket.tokens == bucket.sequences, step.entries.iter().all(|entry| entry.count == 1));
            let chunks = step.entries.iter().map(|entry| entry.count).filter(|&count| count > 1);
            assert!(step.rows.iter().any(|row| row.draft.is_some()) || chunks.sum::<usize>() <= budget.prefill_chunk);
            seen.ahead += step.tokens.iter().filter(|token| matches!(token, Token::Drawn(_))).count();
            for row in step.rows.chunk_by(|before, _| before.draft.is_some()).map(|rows| rows[0]) {
                let sequence = scheduler.running(row.id).unwrap();
                assert!(!sequence.looks_back() || row.position <= sequence.tokens.len(), "its penalties are complete");
            }
            let hashes = device.run(&step);
            (step, hashes)
        });

        let Some((step, hashes)) = std::mem::replace(&mut flight, next) else { continue };
        let mut rejected = HashSet::new();
        for (row, got) in step.rows.iter().zip(hashes) {
            let Some(sequence) = scheduler.running(row.id) else {
                assert!(!open.contains_key(&row.id), "seed {seed}: a row is lost");
                continue;
            };
            let (is_reached, needed) = (!rejected.contains(&row.id), sequence.needed());
            if is_reached {
                assert_eq!((row.position, got), (needed, hash(&sequence.tokens[..needed], needed > switch)));
            }
            let token = sequence.tokens.get(row.position).map_or((got % VOCABULARY) as i32, |&given| given as i32);
            let mut events = Vec::new();
            scheduler.account(
                row,
                Ok(Pick { token, logprob: 0.0, top: Vec::new() }),
                |token| token == END,
                &mut events,
            );
            assert_eq!(events.is_empty(), !is_reached);
            match events.first() {
                Some(Event::Draft { is_accepted: true, .. }) => seen.accepted += 1,
                Some(Event::Draft { id, .. }) => seen.rejected += usize::from(rejected.insert(*id)),
                _ => {}
            }
            if let Some(Event::Finished { id, answer }) = events.pop() {
                assert_eq!(answer.tokens, expected(&open.remove(&id).unwrap(), switch), "seed {seed}");
                seen.reused += answer.reused_tokens;
            }
        }
    }
    scheduler.cache.assert_held([].into_iter());
    assert_eq!(scheduler.cache.free_blocks(), size.blocks);
    seen.preempted += if switch == usize::MAX { scheduler.preemptions } else { 0 };
}

#[test]
fn every_request_gets_the_answer_that_it_would_get_alone_and_no_block_is_lost() {
    let mut seen = Default::default();
    (0..300).for_each(|seed| simulate(seed, &mut seen));
    for kind in &seen {
        assert!(kind.reused > 100 && kind.preempted > 100 && kind.cancelled > 100 && kind.ahead > 100, "{kind:?}");
        assert!(kind.accepted > 100 && kind.rejected > 100, "{kind:?}");
    }
}

fn scheduler(slots: usize) -> Scheduler {
    let budget = Budget { sequences: 8, prefill_chunk: 1024, rows: 8, has_drafts: false };
    Scheduler::new(budget, Size { block_tokens: 64, blocks: 1024, slots, is_recurrent: slots > 0 }, None)
}

fn add(scheduler: &mut Scheduler, id: u64, prompt: Vec<u32>, max_tokens: usize) {
    scheduler.add(Sequence::new(
        RequestId(id),
        Request::generate(prompt, Generation::greedy(max_tokens)),
        None,
        1 << 16,
    ));
}

/// Runs a step that draws ones, and returns each entry's past and count.
fn step(scheduler: &mut Scheduler) -> Option<Vec<(usize, usize)>> {
    let step = scheduler.schedule(&Drafts::new())?;
    for row in &step.rows {
        let pick = Ok(Pick { token: 1, logprob: 0.0, top: Vec::new() });
        scheduler.account(row, pick, |_| false, &mut Vec::new());
    }
    Some(step.entries.iter().map(|entry| (entry.past, entry.count)).collect())
}

#[test]
fn a_long_prompt_comes_in_shrinking_chunks_beside_a_stream() {
    let mut scheduler = scheduler(0);
    add(&mut scheduler, 0, vec![2], 100);
    add(&mut scheduler, 1, vec![3; 17_000], 1);
    let steps: Vec<_> = std::iter::from_fn(|| step(&mut scheduler)).collect();
    assert!(steps.len() == 100 && steps.iter().enumerate().all(|(index, step)| step[0] == (index, 1)));
    let chunks: Vec<usize> = steps.iter().filter_map(|step| Some(step.get(1)?.1)).collect();
    let whole = &chunks[..chunks.len() - 1];
    assert!(whole.is_sorted_by(|a, b| a >= b) && whole.iter().all(|chunk| (chunk + 1) % GRAIN == 0));
    assert_eq!((whole[0], whole[whole.len() - 1], chunks.iter().sum()), (1023, 511, 17_000));
}

#[test]
fn a_request_that_waits_for_blocks_does_not_stop_the_drafts_of_others() {
    let mut scheduler = scheduler(0);
    add(&mut scheduler, 0, vec![2], 100);
    step(&mut scheduler);
    add(&mut scheduler, 1, vec![3; 1 << 16], 1);
    assert!(scheduler.decoding().is_empty(), "it may start in the next step");
    assert_eq!(step(&mut scheduler), Some(vec![(1, 1)]));
    assert_eq!((scheduler.load(), scheduler.decoding().len()), ((1, 1), 1));
}

#[test]
fn a_hybrid_resumes_at_a_prompt_s_last_block_and_where_prompts_part() {
    let starts = |slots| {
        let mut scheduler = scheduler(slots);
        let prompts =
            [(2, 100), (2, 180), (3, 100), (4, 100)].map(|(token, count)| [vec![1; 200], vec![token; count]].concat());
        let run = |(id, prompt)| {
            add(&mut scheduler, id, prompt, 1);
            std::iter::from_fn(|| step(&mut scheduler)).map(|step| step[0].0).min().unwrap()
        };
        (0..).zip(prompts).map(run).collect::<Vec<_>>()
    };
    assert_eq!((starts(0), starts(8)), (vec![0, 256, 192, 192], vec![0, 256, 0, 192]));
}

#[test]
fn beside_a_stream_steps_are_large_only_while_requests_wait() {
    let mut scheduler = scheduler(0);
    scheduler.budget.prefill_chunk = 2048;
    add(&mut scheduler, 0, vec![2], 100);
    step(&mut scheduler);
    (1..=5).for_each(|id| add(&mut scheduler, id, vec![2 + id as u32; 1024], 100));
    let sizes = [(); 3].map(|()| step(&mut scheduler).unwrap().iter().map(|entry| entry.1).sum::<usize>());
    assert_eq!(sizes, [2048, 1024, 1024]);
}
