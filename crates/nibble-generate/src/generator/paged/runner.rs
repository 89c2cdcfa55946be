//! Runs steps on a paged model, without waiting for them.
//!
//! A step's inputs and results lie in one buffer of 32-bit words, so that it takes one copy each way:
//!
//! ```text
//! | top_logprobs | top_tokens | logprobs | drawn | known tokens | sources | offsets | ... | block table |
//! |<---------------- downloaded ---------------->|<-------------------- uploaded --------------------->|
//!                                        |<--- input `tokens` ->|
//! ```
//!
//! The graph looks up each of its tokens in `tokens`, which still holds those that the last step drew.

use std::ops::Range;

use anyhow::{Context, Result, bail};
use nibble_graph::DataType;
use nibble_graph::sample::{FAULTED, MOST_TOPS, Settings};
use nibble_onnx::paging::{Interface, names};

use super::Loaded;
use super::buckets::{self, Bucket};
use super::cache::Size;
use super::scheduler::Budget;
use super::step::{Step, Token};
use crate::generator::request::MOST_DRAFTS;
use crate::model::Signature;
use crate::observer;
use crate::runtime::{Binding, Download, Queue, Repeatable, RunMode, Session, Tensor};
use crate::sampling::Pick;

/// Bound tensors start at multiples of 16 bytes.
const ALIGNMENT: usize = 4;
/// The buffer for masks and penalties starts with room for a mask and this many adjusted tokens in each sequence.
const USUAL_ADJUSTMENTS: usize = 8192;

pub(super) struct Runner {
    /// Each with its binding, once it has run.
    buckets: Vec<(Layout, Option<Repeatable>)>,
    interface: Interface,
    /// The words that each of `logprobs` and `drawn` has.
    rows: usize,
    columns: usize,
    exchange: Tensor,
    data: Tensor,
    /// With an MTP head, `[1, tokens, width]`: the hidden states that the last run has left.
    hidden: Option<Tensor>,
    /// In the order of the signature's states.
    pools: Vec<Tensor>,
    /// The uploaded part of `exchange`.
    staged: Vec<u32>,
    queue: Queue,
    /// Last, so that it outlives the tensors.
    pub session: Session,
}

/// Where a bucket's inputs start, in words from the known tokens.
#[derive(Clone, Copy)]
struct Layout {
    bucket: Bucket,
    sources: usize,
    hidden_sources: usize,
    offsets: usize,
    past_lengths: usize,
    state_slots: usize,
    /// How many of those a sequence has.
    state_columns: usize,
    rows: usize,
    settings: usize,
    rotary_positions: usize,
    positions: usize,
    /// Last, so that the rows of empty sequences need no upload.
    table: usize,
}

/// A step whose results are on their way.
pub(super) struct Launched {
    download: Download,
    /// How many top log-probabilities each row has.
    tops: Vec<usize>,
}

impl Layout {
    fn new(bucket: Bucket, signature: &Signature, has_drafts: bool, has_hidden: bool) -> Self {
        let Bucket { tokens, sequences, rows, longest } = bucket;
        let state_columns = if has_drafts && longest != 1 { 2 + MOST_DRAFTS } else { 2 };
        let mut end = tokens;
        let mut next = |words: usize| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + words;
            start
        };
        Self {
            bucket,
            sources: next(tokens),
            hidden_sources: next(if has_hidden { tokens } else { 0 }),
            offsets: next(sequences + 1),
            past_lengths: next(sequences),
            state_slots: next(state_columns * sequences),
            state_columns,
            rows: next(rows),
            settings: next(rows * Settings::WORDS),
            rotary_positions: next(2 * tokens),
            positions: next(signature.position_bytes() / 4 * tokens),
            table: next(0),
        }
    }
}

impl Runner {
    /// `hidden` is the type and the width of the hidden states, if the model gives them to an MTP head.
    pub fn new(
        loaded: Loaded,
        budget: Budget,
        size: Size,
        context: usize,
        hidden: Option<(DataType, usize)>,
    ) -> Result<Self> {
        let Loaded { session, queue, interface } = loaded;
        let (signature, device) = (&session.model.signature, &session.device);
        let unbound = |bucket| (Layout::new(bucket, signature, budget.has_drafts, hidden.is_some()), None);
        let buckets: Vec<_> = buckets::all(budget).into_iter().map(unbound).collect();
        let (rows, columns) = (budget.rows.next_multiple_of(ALIGNMENT), context.div_ceil(size.block_tokens));
        let uploaded = buckets.iter().map(|(layout, _)| layout.table + layout.bucket.sequences * columns).max();
        let exchange = device.allocate(DataType::I32, &[rows * (2 * MOST_TOPS + 2) + uploaded.unwrap_or(0)])?;
        let width = signature.logits_width;
        let data = budget.sequences * (width.div_ceil(32) + 4 * USUAL_ADJUSTMENTS.min(width).min(context));
        let data = device.allocate(DataType::I32, &[data])?;
        let hidden = hidden.map(|(dtype, width)| device.allocate(dtype, &[1, budget.most_tokens(), width]));
        let (hidden, pools, staged) = (hidden.transpose()?, allocate_pools(&session, size)?, Vec::new());
        Ok(Self { buckets, interface, rows, columns, exchange, data, hidden, pools, staged, queue, session })
    }

    /// The runner of this model's MTP head. It has the same buffers, so that each run can take the tokens and the hidden
    /// states of the one before, whichever of the two that was. Its layouts are no larger than the model's.
    pub fn for_head(&self, loaded: Loaded, budget: Budget, size: Size) -> Result<Self> {
        let Loaded { session, queue, interface } = loaded;
        let unbound = |bucket| (Layout::new(bucket, &session.model.signature, false, true), None);
        let buckets = buckets::for_head(budget).into_iter().map(unbound).collect();
        let (exchange, data, hidden) = (self.exchange.clone(), self.data.clone(), self.hidden.clone());
        let (pools, staged) = (allocate_pools(&session, size)?, Vec::new());
        Ok(Self { buckets, interface, exchange, data, hidden, pools, staged, queue, session, ..*self })
    }

    /// Makes every bucket's plan, kernels and graph. Nothing runs.
    pub fn prepare(&mut self) -> Result<()> {
        let _busy = observer::busy("preparing the model's steps");
        // All kernels compile side by side first. The largest step then comes first, and sizes the arena.
        for mode in [RunMode::PrepareKernels, RunMode::PrepareGraph] {
            (0..self.buckets.len()).rev().try_for_each(|index| self.bound(index)?.binding().run_as(mode))?;
        }
        Ok(())
    }

    /// Queues a step behind those that run. `settings` are those of its rows, and refer to `data`.
    pub fn enqueue(&mut self, step: &Step, settings: &[Settings], data: &[u32]) -> Result<()> {
        let index = self.buckets.iter().position(|(layout, _)| layout.bucket.holds(step));
        let index = index.expect("the scheduler keeps to its budget");
        if data.len() > self.data.shape[0] {
            self.data = self.session.device.allocate(DataType::I32, &[data.len().next_power_of_two()])?;
            self.buckets.iter_mut().for_each(|(_, binding)| *binding = None);
        }
        self.stage(self.buckets[index].0, step, settings);
        self.queue.upload(&self.exchange, self.results()[3].end, &self.staged)?;
        self.queue.upload(&self.data, 0, data)?;
        let _busy = observer::busy("running the model");
        self.bound(index)?.run()
    }

    /// The same, and then the download of its results.
    pub fn launch(&mut self, step: &Step, settings: &[Settings], data: &[u32]) -> Result<Launched> {
        self.enqueue(step, settings, data)?;
        let results = self.results();
        let tops: Vec<usize> = settings.iter().map(|row| row.tops as usize).collect();
        let first = if tops.iter().any(|&count| count > 0) { 0 } else { results[2].start };
        Ok(Launched { download: self.queue.download(&self.exchange, first..results[3].end)?, tops })
    }

    /// Waits for a step, and not for any after it.
    pub fn finish(&self, Launched { download, tops }: Launched) -> Result<Vec<Pick>> {
        let words = download.finish()?;
        let results = self.results();
        let skipped = results[3].end - words.len();
        let word = |part: usize, index: usize| words[results[part].start + index - skipped];
        let float = |part, index| f64::from(f32::from_bits(word(part, index)));
        let pick = |(row, count): (usize, usize)| {
            let top = (row * MOST_TOPS..).take(count).map(|index| (word(1, index), float(0, index)));
            let top = top.filter(|&(token, _)| token as i32 >= 0).collect();
            Pick { token: word(3, row) as i32, logprob: float(2, row), top }
        };
        let picks: Vec<Pick> = tops.into_iter().enumerate().map(pick).collect();
        if picks.iter().any(|pick| pick.token == FAULTED) {
            self.buckets
                .iter()
                .find_map(|(_, binding)| binding.as_ref())
                .map(|step| step.binding().synchronize_outputs())
                .transpose()?;
            bail!("the device reported a fault");
        }
        Ok(picks)
    }

    /// Where `top_logprobs`, `top_tokens`, `logprobs` and `drawn` are.
    fn results(&self) -> [Range<usize>; 4] {
        let starts = [0, MOST_TOPS, 2 * MOST_TOPS, 2 * MOST_TOPS + 1, 2 * MOST_TOPS + 2].map(|part| part * self.rows);
        std::array::from_fn(|part| starts[part]..starts[part + 1])
    }

    /// Writes a step's inputs. Padding is token 0 at position 0, empty sequences, and rows that are skipped.
    fn stage(&mut self, layout: Layout, step: &Step, settings: &[Settings]) {
        let (words, bucket) = (&mut self.staged, layout.bucket);
        words.clear();
        words.resize(layout.table + step.entries.len() * self.columns, 0);
        for at in 0..bucket.tokens {
            (words[at], words[layout.sources + at]) = match *step.tokens.get(at).unwrap_or(&Token::Known(0)) {
                Token::Known(token) => (token, (self.rows + at) as u32),
                Token::Drawn(row) => (0, row as u32),
            };
        }
        words[layout.hidden_sources..].iter_mut().zip(&step.hidden).for_each(|(word, &row)| *word = row as u32);

        let own_positions = self.session.model.signature.positions.as_ref();
        let (planes, stride) =
            own_positions.map_or((0, 0), |(port, planes)| (planes.iter().product(), port.dtype.bytes(1) / 4));
        let mut first = 0;
        for (index, entry) in step.entries.iter().enumerate() {
            words[layout.offsets + index] = first as u32;
            words[layout.past_lengths + index] = entry.past as u32;
            let mut slots =
                [entry.state_from, entry.state_to].into_iter().chain(entry.earlier_states.iter().copied().map(Some));
            let columns = &mut words[layout.state_slots + layout.state_columns * index..][..layout.state_columns];
            columns.fill_with(|| slots.next().flatten().map_or(u32::MAX, |slot| slot as u32));
            let table = &mut words[layout.table + index * self.columns..][..self.columns];
            table.iter_mut().zip(&entry.blocks).for_each(|(word, &block)| *word = block as u32);
            let tables = self.interface.long_positions.filter(|_| entry.is_long).unwrap_or(0);
            for (at, position) in (first..).zip(entry.past..entry.past + entry.count) {
                words[layout.rotary_positions + 2 * at] = (tables + position) as u32;
                for plane in 0..planes {
                    words[layout.positions + (plane * bucket.tokens + at) * stride] = position as u32;
                }
            }
            first += entry.count;
        }
        words[layout.offsets..][step.entries.len()..=bucket.sequences].fill(first as u32);

        words[layout.rows..].iter_mut().zip(&step.rows).for_each(|(word, row)| *word = row.token as u32);
        let rows: &mut [Settings] =
            bytemuck::cast_slice_mut(&mut words[layout.settings..][..bucket.rows * Settings::WORDS]);
        rows.fill(Settings::of(Settings::SKIP));
        rows[..settings.len()].copy_from_slice(settings);
    }

    fn bound(&mut self, index: usize) -> Result<&mut Repeatable> {
        let binding = match self.buckets[index].1.take() {
            Some(binding) => binding,
            None => Repeatable::new(&self.session, &self.queue, self.bind(self.buckets[index].0)?, index)?,
        };
        Ok(self.buckets[index].1.insert(binding))
    }

    fn bind(&self, layout: Layout) -> Result<Binding> {
        use DataType::{F32, I32, I64};
        let Bucket { tokens, sequences, rows, longest } = layout.bucket;
        let (signature, results) = (&self.session.model.signature, self.results());
        let uploaded =
            |start: usize, dtype, shape: &[usize]| self.exchange.view_as(results[3].end + start, dtype, shape);
        let mut inputs = vec![
            (names::TOKENS, self.exchange.view(results[3].start, &[self.rows + tokens])?),
            (names::SOURCES, uploaded(layout.sources, I32, &[1, tokens])?),
            (names::OFFSETS, uploaded(layout.offsets, I32, &[sequences + 1])?),
            (names::PAST_LENGTHS, uploaded(layout.past_lengths, I32, &[sequences])?),
            (names::STATE_SLOTS, uploaded(layout.state_slots, I32, &[sequences, layout.state_columns])?),
            (names::ROWS, uploaded(layout.rows, I32, &[rows])?),
            (names::SETTINGS, uploaded(layout.settings, I32, &[rows, Settings::WORDS])?),
            (names::ROTARY_POSITIONS, uploaded(layout.rotary_positions, I64, &[1, tokens])?),
            (names::TABLE, uploaded(layout.table, I32, &[sequences, self.columns])?),
            (names::LONGEST, uploaded(0, I32, &[longest, 0, 0])?),
            (names::DATA, self.data.clone()),
        ];
        if let Some((port, planes)) = &signature.positions {
            inputs.push((&port.name, uploaded(layout.positions, port.dtype, &[&planes[..], &[1, tokens]].concat())?));
        }

        let mut binding = self.session.binding()?;
        if let Some(hidden) = &self.hidden {
            inputs.push((names::HIDDEN, hidden.clone()));
            inputs.push((names::HIDDEN_SOURCES, uploaded(layout.hidden_sources, I32, &[tokens])?));
            let is_head = self.interface.inputs.iter().any(|input| input == names::HIDDEN);
            let shape = [1, if is_head { rows } else { tokens }, hidden.shape[2]];
            binding.output(names::NEW_HIDDEN, &hidden.view(0, &shape)?)?;
        }
        inputs.retain(|(name, _)| self.interface.inputs.iter().any(|input| input == name));
        inputs.iter().try_for_each(|(name, tensor)| binding.input(name, tensor))?;
        for (state, pool) in signature.states.iter().zip(&self.pools) {
            binding.input(&state.past.name, pool)?;
            binding.output(&state.present, pool)?;
        }
        let (tops, one) = (&[rows, MOST_TOPS][..], &[rows][..]);
        let outputs = [
            (names::TOP_LOGPROBS, F32, tops),
            (names::TOP_TOKENS, I32, tops),
            (names::LOGPROBS, F32, one),
            (names::DRAWN, I32, one),
        ];
        for ((name, dtype, shape), place) in outputs.into_iter().zip(&results) {
            binding.output(name, &self.exchange.view_as(place.start, dtype, shape)?)?;
        }
        Ok(binding)
    }
}

fn allocate_pools(session: &Session, size: Size) -> Result<Vec<Tensor>> {
    let pools = session.model.signature.states.iter().map(|state| {
        session.device.allocate(state.past.dtype, &state.pooled_shape(size.blocks, size.block_tokens, size.slots))
    });
    let tokens = size.blocks.saturating_mul(size.block_tokens);
    pools.collect::<Result<_>>().with_context(|| format!("there is no room for a cache of {tokens} tokens"))
}
