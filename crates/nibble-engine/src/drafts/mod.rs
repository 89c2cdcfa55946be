//! Asks the operators what they do for new input shapes: those whose inputs differ from an earlier plan's.

mod guesses;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use nibble_graph::ValueId;
use nibble_ops::{Buffer, Call, NodePlan, Phase, Place, Planner, Target, Tensor};

use self::guesses::{Guess, Guesser};
use crate::helpers::Helpers;
use crate::model::{Model, ModelValue};
use crate::template::Template;

/// The nodes that are planned before any guess: enough for what comes before the layers, and for a few of those.
const LEAD: usize = 24;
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

/// What a plan is made from.
#[derive(Clone, Copy)]
pub(crate) struct Sources<'a> {
    pub model: &'a Model,
    pub target: &'a Target,
    pub inputs: &'a [Arc<Tensor>],
    /// The nodes of the earlier plan.
    pub base: Option<&'a [Arc<PlannedNode>]>,
}

impl<'a> Sources<'a> {
    /// A value as the `settled` nodes give it, and otherwise as it was in the earlier plan.
    fn tensor(self, id: ValueId, settled: impl FnOnce(usize) -> Option<&'a Draft>) -> Option<&'a Tensor> {
        match self.model.values[id.0] {
            ModelValue::Unused => None,
            ModelValue::Input(index) => Some(&self.inputs[index]),
            ModelValue::Constant(ref tensor) => Some(tensor),
            ModelValue::Output { node, slot } => match settled(node) {
                Some(draft) => draft.node.outputs[slot].as_ref(),
                None => self.base?[node].outputs[slot].as_ref(),
            },
        }
    }

    fn draft(self, index: usize, inputs: &[Option<&Tensor>]) -> Result<Draft> {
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
}

pub(crate) struct Drafter<'a> {
    sources: Sources<'a>,
    /// By node: whether an input is known to differ from the earlier plan's.
    stale: Vec<bool>,
    /// For the first nodes. `None` where the earlier plan's node holds.
    pub lead: Vec<Option<Draft>>,
}

impl<'a> Drafter<'a> {
    /// Plans the first nodes. Without an earlier plan, all nodes are `stale`.
    pub fn start(sources: Sources<'a>, mut stale: Vec<bool>) -> Result<Self> {
        let mut lead = Vec::with_capacity(stale.len());
        for _ in 0..LEAD.min(stale.len()) {
            lead.push(next_draft(sources, &mut stale, [&[], &lead], None, |_, _: &mut Draft| Ok(()))?);
        }
        Ok(Self { sources, stale, lead })
    }

    /// Plans the nodes that are left. `refine` works on each as soon as it is there, while its calls are in the cache.
    pub fn finish(self, helpers: &Helpers, refine: impl Refine) -> Result<Vec<Option<Draft>>> {
        let Self { sources, mut stale, mut lead } = self;
        let left = stale.len() - lead.len();
        let mut chain = |guesses: &mut dyn Iterator<Item = Option<Guess>>| {
            let mut rest = Vec::with_capacity(left);
            for _ in 0..left {
                rest.push(next_draft(sources, &mut stale, [&lead, &rest], guesses.next().flatten(), &refine)?);
            }
            anyhow::Ok(rest)
        };
        let threads = (left / WORTH_A_THREAD).min(Helpers::threads());
        let rest = match (threads > 1).then(|| Guesser::new(sources, &lead, &refine)).flatten() {
            Some(guesser) => helpers.beside(threads - 1, || while guesser.work() {}, || chain(&mut guesser.guesses())),
            None => chain(&mut std::iter::empty()),
        };
        lead.extend(rest?);
        Ok(lead)
    }
}

/// Further work on a node's draft, on any thread.
pub(crate) trait Refine: Fn(usize, &mut Draft) -> Result<()> + Sync {}
impl<F: Fn(usize, &mut Draft) -> Result<()> + Sync> Refine for F {}

/// Deals with the node after the `settled` ones, and marks the readers of each output that differs from the earlier plan's.
fn next_draft(
    sources: Sources<'_>,
    stale: &mut [bool],
    settled: [&[Option<Draft>]; 2],
    guess: Option<Guess>,
    refine: impl Refine,
) -> Result<Option<Draft>> {
    let ([lead, rest], model) = (settled, sources.model);
    let index = lead.len() + rest.len();
    if !stale[index] {
        return Ok(None);
    }
    let settled = |node: usize| lead.get(node).unwrap_or_else(|| &rest[node - lead.len()]).as_ref();
    let node = &model.nodes[index];
    let inputs = node.inputs.iter().map(|&id| sources.tensor(id?, settled));
    let holds = |guess: &Guess| guess.inputs.iter().zip(inputs.clone()).all(|(guessed, real)| guessed.as_ref() == real);
    let draft = match guess.filter(holds) {
        Some(guess) => guess.draft,
        None => {
            let mut draft = sources.draft(index, &Vec::from_iter(inputs))?;
            refine(index, &mut draft)?;
            draft
        }
    };
    for (slot, id) in node.outputs.iter().enumerate() {
        if let (Some(id), Some(base)) = (id, sources.base)
            && base[index].outputs[slot] != draft.node.outputs[slot]
        {
            model.mark_readers(*id, stale);
        }
    }
    Ok(Some(draft))
}
