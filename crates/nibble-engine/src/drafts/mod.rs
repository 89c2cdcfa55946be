//! Asks the operators what they do for new input shapes: those whose inputs differ from an earlier plan's.

mod guesses;

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail};
use nibble_graph::ValueId;
use nibble_ops::{Buffer, Call, NodePlan, Phase, Place, Planner, Target, Tensor};

use self::guesses::{Guess, Guesser};
use crate::helpers::{Awaited, Helpers};
use crate::model::{Model, ModelValue};
use crate::template::Template;

/// The nodes that are planned before any guess: enough for what comes before the layers, and for a few of those.
const LEAD: usize = 24;
/// The nodes that pay for waking a thread.
const WORTH_A_THREAD: usize = 32;

#[derive(Clone, Default)]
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

/// Plans the nodes that are `stale`, and those whose inputs turn out to differ from the earlier plan's. Gives `None` for
/// each of the others. Helpers are woken if the nodes may be `many`.
///
/// `after_lead` sees the first nodes. What it gives works on each later one as soon as that is there, while its calls
/// are in the cache.
pub(crate) fn draft<R: Refine>(
    sources: Sources<'_>,
    mut stale: Vec<bool>,
    many: Option<&Helpers>,
    after_lead: impl FnOnce(&[Option<Draft>]) -> R,
) -> Result<Vec<Option<Draft>>> {
    let (count, leading) = (stale.len(), LEAD.min(stale.len()));
    let threads = ((count - leading) / WORTH_A_THREAD).min(Helpers::threads());
    let mut lead = OnceLock::new();
    let rest = {
        let (refine, guesser) = (OnceLock::new(), Awaited::default());
        let helpers = many.filter(|_| threads > 1 && sources.base.is_some());
        let chain = || {
            let promise = guesser.promise();
            let mut first = Vec::with_capacity(count);
            for _ in 0..leading {
                first.push(next_draft(sources, &mut stale, [&[], &first], None, |_, _: &mut Draft| Ok(()))?);
            }
            let lead = lead.get_or_init(|| first);
            let refine = refine.get_or_init(|| after_lead(lead));
            let guesser = promise.keep(helpers.and_then(|_| Guesser::new(sources, lead, refine)));
            let (mut guesses, mut rest) = (guesser.into_iter().flat_map(Guesser::guesses), Vec::with_capacity(count));
            for _ in leading..count {
                rest.push(next_draft(sources, &mut stale, [lead, &rest], guesses.next().flatten(), refine)?);
            }
            anyhow::Ok(rest)
        };
        match helpers {
            Some(helpers) => helpers.beside(threads - 1, || guesses::help(sources, leading, &guesser), chain),
            None => chain(),
        }
    };
    let mut drafts = lead.take().unwrap_or_default();
    drafts.extend(rest?);
    Ok(drafts)
}

/// Further work on a node's draft, on any thread.
pub(crate) trait Refine: Fn(usize, &mut Draft) -> Result<()> + Send + Sync {}
impl<F: Fn(usize, &mut Draft) -> Result<()> + Send + Sync> Refine for F {}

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
