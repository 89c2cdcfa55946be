//! Asks the operators what they do for new input shapes: those whose inputs differ from an earlier plan's.
//!
//! A node needs the shapes that the nodes before it give, so this is a chain, and for a new number of tokens it takes
//! longer than the step. But layers repeat. The first nodes show what becomes of each old shape, and with that as a
//! guess for their inputs, the other nodes are planned in parallel. The chain then takes over each result whose inputs
//! were guessed right, and plans the rest itself. Planning is a pure function, so a guess never changes a plan.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use nibble_graph::ValueId;
use nibble_ops::{Buffer, Call, NodePlan, Phase, Place, Planner, Target, Tensor};
use rustc_hash::FxHashMap;

use crate::helpers::Helpers;
use crate::lock;
use crate::model::{Model, ModelValue};
use crate::template::Template;

/// The nodes that are planned before any guess: enough for what comes before the layers, and for a few of those.
const LEAD: usize = 24;
/// The nodes that a thread takes at a time. A thread that starts late then holds up nothing.
const PART: usize = 8;
/// The nodes that pay for waking a thread.
const WORTH_A_THREAD: usize = 32;

#[derive(Default)]
pub(crate) struct PlannedNode {
    pub outputs: Vec<Option<Tensor>>,
    pub buffers: Vec<(Buffer, usize)>,
    pub templates: Vec<Template>,
    pub in_place: Vec<(Place, Place)>,
    pub phase: Option<Box<Phase>>,
}

/// A node whose `calls` have yet to become its templates.
pub(crate) struct Draft {
    pub node: PlannedNode,
    pub calls: Vec<Call>,
}

/// A draft, and the inputs for which it holds.
struct Guess {
    inputs: Vec<Option<Tensor>>,
    draft: Draft,
}

/// For the output slot, shape and strides of a tensor in the earlier plan, a tensor with those that have taken their
/// place. The slot tells apart outputs of one shape that change differently, as a product and its handed-over norm do.
type Changes<'a> = FxHashMap<(usize, &'a [usize], &'a [usize]), &'a Tensor>;

pub(crate) struct Drafter<'a> {
    model: &'a Model,
    target: &'a Target,
    inputs: &'a [Arc<Tensor>],
    base: Option<&'a [Arc<PlannedNode>]>,
    /// By node: whether an input is known to differ from the earlier plan's.
    stale: Vec<bool>,
    /// For the nodes so far. `None` where the earlier plan's node holds.
    pub drafts: Vec<Option<Draft>>,
}

impl<'a> Drafter<'a> {
    /// Plans the first nodes. Without a `base`, all nodes are `stale`.
    pub fn start(
        model: &'a Model,
        target: &'a Target,
        inputs: &'a [Arc<Tensor>],
        base: Option<&'a [Arc<PlannedNode>]>,
        stale: Vec<bool>,
    ) -> Result<Self> {
        let mut drafter = Self { model, target, inputs, base, stale, drafts: Vec::with_capacity(model.nodes.len()) };
        (0..LEAD.min(model.nodes.len())).try_for_each(|_| drafter.advance(None))?;
        Ok(drafter)
    }

    /// Guesses for the nodes that are left, in their order, if that pays. `refine` works on each, on its thread.
    fn guess(&self, helpers: &Helpers, refine: impl Fn(usize, &mut Draft) -> Result<()> + Sync) -> Vec<Option<Guess>> {
        let left = self.drafts.len()..self.model.first_delivery();
        let threads = (left.len() / WORTH_A_THREAD).min(Helpers::threads());
        // The very first nodes work on the mask and the lengths, and say little about the layers.
        let layers = &self.drafts[self.drafts.len() / 2..];
        let most_are_stale = 4 * layers.iter().flatten().count() > 3 * layers.len();
        let Some(base) = self.base.filter(|_| threads > 1 && most_are_stale) else { return Vec::new() };

        let redone = self.drafts.iter().zip(base).filter_map(|(new, old)| Some((&new.as_ref()?.node, old)));
        let outputs = redone.flat_map(|(new, old)| old.outputs.iter().zip(&new.outputs).enumerate());
        let outputs = outputs.filter_map(|(slot, (old, new))| Some((slot, old.as_ref()?, new.as_ref()?)));
        let changes: Changes<'_> = outputs.map(|(slot, old, new)| ((slot, &*old.shape, &*old.strides), new)).collect();
        let (next, guesses) = (AtomicUsize::new(left.start), Mutex::new(Vec::from_iter(left.clone().map(|_| None))));
        helpers.share(threads, || {
            while let Some(start) = Some(next.fetch_add(PART, Ordering::Relaxed)).filter(|start| left.contains(start)) {
                // Guessed inputs may be such as no step can have. The chain meets any real failure again.
                let part = || self.guess_part(start..left.end.min(start + PART), &changes, &refine);
                let part = catch_unwind(AssertUnwindSafe(part)).unwrap_or_default();
                lock(&guesses)[start - left.start..].iter_mut().zip(part).for_each(|(place, guess)| *place = guess);
            }
        });
        std::mem::take(&mut *lock(&guesses))
    }

    /// Plans the nodes that are left. `refine` works on each as soon as it is there, while its calls are in the cache.
    pub fn finish(
        mut self,
        helpers: &Helpers,
        refine: impl Fn(usize, &mut Draft) -> Result<()> + Sync,
    ) -> Result<Vec<Option<Draft>>> {
        let mut guesses = self.guess(helpers, &refine).into_iter();
        for index in self.drafts.len()..self.model.nodes.len() {
            self.advance(guesses.next().flatten())?;
            self.drafts[index].as_mut().map(|draft| refine(index, draft)).transpose()?;
        }
        Ok(self.drafts)
    }

    /// Deals with the next node, and marks the readers of each output that differs from the earlier plan's.
    fn advance(&mut self, guess: Option<Guess>) -> Result<()> {
        let (index, model) = (self.drafts.len(), self.model);
        if !self.stale[index] {
            self.drafts.push(None);
            return Ok(());
        }
        let node = &model.nodes[index];
        let inputs: Vec<_> = node.inputs.iter().map(|&id| self.tensor(id?)).collect();
        let holds = |guess: &Guess| guess.inputs.iter().map(Option::as_ref).eq(inputs.iter().copied());
        let draft = guess.filter(holds).map_or_else(|| self.draft(index, &inputs), |guess| Ok(guess.draft))?;
        for (slot, id) in node.outputs.iter().enumerate() {
            if let (Some(id), Some(base)) = (id, self.base)
                && base[index].outputs[slot] != draft.node.outputs[slot]
            {
                model.mark_readers(*id, &mut self.stale);
            }
        }
        self.drafts.push(Some(draft));
        Ok(())
    }

    /// A value as far as it is settled, and otherwise as it was in the earlier plan.
    fn tensor(&self, id: ValueId) -> Option<&Tensor> {
        match self.model.values[id.0] {
            ModelValue::Unused => None,
            ModelValue::Input(index) => Some(&self.inputs[index]),
            ModelValue::Constant(ref tensor) => Some(tensor),
            ModelValue::Output { node, slot } => match self.drafts.get(node) {
                Some(Some(draft)) => draft.node.outputs[slot].as_ref(),
                _ => self.base?[node].outputs[slot].as_ref(),
            },
        }
    }

    fn draft(&self, index: usize, inputs: &[Option<&Tensor>]) -> Result<Draft> {
        let node = &self.model.nodes[index];
        // An operator would take a missing tensor for an omitted input.
        if let Some(slot) = node.inputs.iter().zip(inputs).position(|(id, tensor)| id.is_some() && tensor.is_none()) {
            bail!("{}: input {slot} is an output that its node does not compute", node.label);
        }
        let mut planner = Planner::new(self.target, index, inputs, &node.outputs).reading(&node.inputs);
        node.op.plan(&mut planner).with_context(|| node.label.clone())?;
        let NodePlan { outputs, buffers, calls, in_place, phase } = planner.finish();
        Ok(Draft { node: PlannedNode { outputs, buffers, in_place, phase, templates: Vec::new() }, calls })
    }

    /// One entry for each node of the part: `None` where the guessed inputs do not plan.
    fn guess_part(
        &self,
        part: Range<usize>,
        changes: &Changes<'_>,
        refine: impl Fn(usize, &mut Draft) -> Result<()>,
    ) -> Vec<Option<Guess>> {
        let mut guesses: Vec<Option<Guess>> = Vec::with_capacity(part.len());
        for index in part.clone() {
            let input = |id: ValueId| {
                let ModelValue::Output { node, slot } = self.model.values[id.0] else {
                    return self.tensor(id).cloned();
                };
                if let Some(Some(guess)) = node.checked_sub(part.start).map(|place| &guesses[place]) {
                    return guess.draft.node.outputs[slot].clone();
                }
                let old = self.tensor(id)?;
                let change = changes.get(&(slot, &*old.shape, &*old.strides)).filter(|_| node >= self.drafts.len());
                let like = change.filter(|_| old.known.is_none()).map_or(old, |new| new);
                Some(Tensor {
                    shape: like.shape.clone(),
                    strides: like.strides.clone(),
                    known: old.known.clone(),
                    ..*old
                })
            };
            let inputs: Vec<_> = self.model.nodes[index].inputs.iter().map(|&id| input(id?)).collect();
            let draft = self.draft(index, &Vec::from_iter(inputs.iter().map(Option::as_ref)));
            let draft = draft.and_then(|mut draft| refine(index, &mut draft).map(|()| draft));
            guesses.push(draft.ok().map(|draft| Guess { inputs, draft }));
        }
        guesses
    }
}
