//! Plans nodes in parallel, on guessed inputs.
//!
//! A node needs the shapes that the nodes before it give, so this is a chain, and for a new number of tokens it takes
//! longer than the step. But layers repeat. The first nodes show what becomes of each old shape, and with that as a
//! guess for their inputs, the other nodes are planned in parallel. Meanwhile the chain takes over each result whose inputs
//! were guessed right, and plans the rest itself. Planning is a pure function, so a guess never changes a plan.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use nibble_graph::ValueId;
use nibble_ops::Tensor;
use rustc_hash::FxHashMap;

use super::{Draft, Refine, Sources};
use crate::helpers::Awaited;
use crate::lock;
use crate::model::ModelValue;

/// The nodes that a thread takes at a time. A thread that starts late then holds up nothing.
const PART: usize = 8;

/// A draft, and the inputs for which it holds.
pub(super) struct Guess {
    pub inputs: Vec<Option<Tensor>>,
    pub draft: Draft,
}

/// For the output slot, shape and strides of a tensor in the earlier plan, a tensor with those that have taken their
/// place. The slot tells apart outputs of one shape that change differently, as a product and its handed-over norm do.
type Changes<'a> = FxHashMap<(usize, &'a [usize], &'a [usize]), &'a Tensor>;

/// A helper's part. Waking up takes it about half as long as the `leading` nodes take the chain. For the other half it
/// plans the next nodes as they were, only to get the operators' code and data into its core's caches.
pub(super) fn help<R: Refine>(sources: Sources<'_>, leading: usize, guesser: &Awaited<Guesser<'_, R>>) {
    for (index, node) in sources.model.nodes.iter().enumerate().skip(leading).take_while(|_| guesser.is_due()) {
        let inputs: Vec<_> = node.inputs.iter().map(|&id| sources.tensor(id?, |_| None)).collect();
        _ = catch_unwind(AssertUnwindSafe(|| sources.draft(index, &inputs)));
    }
    while guesser.wait().is_some_and(Guesser::work) {}
}

/// Plans the nodes after the `lead` on guessed inputs, in parts that any thread may take.
pub(super) struct Guesser<'a, R> {
    sources: Sources<'a>,
    lead: &'a [Option<Draft>],
    changes: Changes<'a>,
    refine: R,
    next_part: AtomicUsize,
    /// Each part once it is done, with an entry for each node: `None` where the guessed inputs do not plan.
    parts: Vec<Mutex<Option<Vec<Option<Guess>>>>>,
}

impl<'a, R: Refine> Guesser<'a, R> {
    /// `None` if guessing would not pay.
    pub fn new(sources: Sources<'a>, lead: &'a [Option<Draft>], refine: R) -> Option<Self> {
        // The very first nodes work on the mask and the lengths, and say little about the layers.
        let layers = &lead[lead.len() / 2..];
        let base = sources.base.filter(|_| 4 * layers.iter().flatten().count() > 3 * layers.len())?;
        let redone = lead.iter().zip(base).filter_map(|(new, old)| Some((&new.as_ref()?.node, old)));
        let outputs = redone.flat_map(|(new, old)| old.outputs.iter().zip(&new.outputs).enumerate());
        let outputs = outputs.filter_map(|(slot, (old, new))| Some((slot, old.as_ref()?, new.as_ref()?)));
        let changes = outputs.map(|(slot, old, new)| ((slot, &*old.shape, &*old.strides), new)).collect();
        let parts = (lead.len()..base.len()).step_by(PART).map(|_| Mutex::default()).collect();
        Some(Self { sources, lead, changes, refine, next_part: AtomicUsize::new(0), parts })
    }

    /// Does the next part, if one is left.
    fn work(&self) -> bool {
        let part = self.next_part.fetch_add(1, Ordering::Relaxed);
        let Some(done) = self.parts.get(part) else { return false };
        let start = self.lead.len() + part * PART;
        let nodes = start..self.sources.model.nodes.len().min(start + PART);
        // Guessed inputs may be such as no step can have. The chain meets any real failure again.
        let guesses = catch_unwind(AssertUnwindSafe(|| self.guess(nodes.clone())));
        *lock(done) = Some(guesses.unwrap_or_else(|_| nodes.map(|_| None).collect()));
        true
    }

    /// All guesses in their order. Where the next is not there yet the caller works too. It never waits: with no part
    /// left to take, the chain plans those nodes itself.
    pub fn guesses(&self) -> impl Iterator<Item = Option<Guess>> {
        self.parts.iter().flat_map(|part| {
            while lock(part).is_none() && self.work() {}
            let guesses = lock(part).take().unwrap_or_default();
            guesses.into_iter().chain(std::iter::repeat_with(|| None)).take(PART)
        })
    }

    fn guess(&self, part: Range<usize>) -> Vec<Option<Guess>> {
        let (sources, mut guesses) = (self.sources, Vec::<Option<Guess>>::with_capacity(part.len()));
        for index in part.clone() {
            let input = |id: ValueId| {
                let old = sources.tensor(id, |node| self.lead.get(node)?.as_ref());
                let ModelValue::Output { node, slot } = sources.model.values[id.0] else { return old.cloned() };
                if let Some(Some(guess)) = node.checked_sub(part.start).map(|place| &guesses[place]) {
                    return guess.draft.node.outputs[slot].clone();
                }
                let old = old?;
                let change = self.changes.get(&(slot, &*old.shape, &*old.strides)).filter(|_| node >= self.lead.len());
                let like = change.filter(|_| old.known.is_none()).map_or(old, |new| new);
                Some(Tensor {
                    shape: like.shape.clone(),
                    strides: like.strides.clone(),
                    known: old.known.clone(),
                    ..*old
                })
            };
            let inputs: Vec<_> = sources.model.nodes[index].inputs.iter().map(|&id| input(id?)).collect();
            let draft = sources.draft(index, &Vec::from_iter(inputs.iter().map(Option::as_ref)));
            let draft = draft.and_then(|mut draft| (self.refine)(index, &mut draft).map(|()| draft));
            guesses.push(draft.ok().map(|draft| Guess { inputs, draft }));
        }
        guesses
    }
}
