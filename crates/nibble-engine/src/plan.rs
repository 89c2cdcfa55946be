//! What a model does for given input shapes. A new plan shares with an earlier one every node that is unaffected.

use std::sync::Arc;

use anyhow::{Context, Result};
use nibble_device::Launch;
use nibble_ops::{Buffer, Call, Target, Tensor};

use crate::capture::Capture;
use crate::drafts::{self, Draft, PlannedNode, Sources};
use crate::faults::Faults;
use crate::helpers::Helpers;
use crate::kernels::Kernels;
use crate::layout::Layout;
use crate::merging;
use crate::model::Model;
use crate::template::Template;

/// Everything that a plan depends on. For each input: its rank, its shape and, if the host must know them, its elements.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct PlanKey(Vec<usize>);

impl PlanKey {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn push_shape(&mut self, shape: &[usize]) {
        self.0.push(shape.len());
        shape.iter().for_each(|&size| self.0.push(size));
    }

    pub fn push_elements(&mut self, elements: impl Iterator<Item = i64>) {
        self.0.extend(elements.map(|element| element as usize));
    }

    pub fn first_shape(&self) -> Option<&[usize]> {
        self.0.split_first().map(|(&rank, rest)| &rest[..rank])
    }

    /// The shape and the known elements of each input.
    pub fn inputs<'a>(&'a self, model: &'a Model) -> impl Iterator<Item = (&'a [usize], &'a [usize])> {
        let mut rest = &self.0[..];
        model.inputs.iter().map(move |input| {
            let (shape, after) = rest[1..].split_at(rest[0]);
            let (elements, after) = after.split_at(if input.known { shape.iter().product() } else { 0 });
            rest = after;
            (shape, elements)
        })
    }
}

pub(crate) struct Plan {
    /// Differs between any two plans of a model.
    pub id: u64,
    pub key: PlanKey,
    inputs: Vec<Arc<Tensor>>,
    pub nodes: Vec<Arc<PlannedNode>>,
    pub layout: Arc<Layout>,
    /// For each output its bytes, its rank and its shape. Every step reads them, so they lie together.
    outputs: Vec<usize>,
    pub merged: Merging,
}

/// The same step with the one-kernel step in it, or why there is none. Of that plan only the nodes and the layout count.
type Merging = Result<Box<Plan>, Arc<str>>;

/// What planning needs from the session.
pub(crate) struct Resources<'a> {
    pub target: &'a Target,
    pub kernels: &'a mut Kernels,
    pub faults: &'a Faults,
    /// Loading and timing kernels could spoil the caller's capture.
    pub in_capture: bool,
}

impl Plan {
    pub fn derive(
        model: &Model,
        key: &PlanKey,
        id: u64,
        base: Option<&Plan>,
        helpers: &Helpers,
        resources: Resources<'_>,
    ) -> Result<Self> {
        let mut stale = vec![base.is_none(); model.nodes.len()];
        let inputs = input_tensors(model, key, base, &mut stale);
        let Resources { target, kernels, faults, in_capture } = resources;
        // Turns a draft's calls into templates, if their kernels are at hand.
        let resolve = |kernels: &Kernels, index: usize, draft: &mut Draft| {
            let Some(found) = draft.calls.iter().map(|call| kernels.get(call)).collect::<Option<Vec<_>>>() else {
                return Ok(());
            };
            let node = &model.nodes[index];
            draft.node.templates.reserve_exact(found.len());
            for (call, kernel) in std::mem::take(&mut draft.calls).into_iter().zip(found) {
                let template = Template::new(call, kernel, node, target, faults);
                draft.node.templates.push(template.with_context(|| node.label.clone())?);
            }
            anyhow::Ok(())
        };
        let sources = Sources { model, target, inputs: &inputs, base: base.map(|base| &*base.nodes) };
        // Most nodes follow the tokens, which are the first input.
        let many = base.filter(|base| base.key.first_shape() != key.first_shape()).map(|_| helpers);
        let lent = &mut *kernels;
        let drafts = drafts::draft(sources, stale, many, move |lead| {
            lead.iter().flatten().flat_map(|draft| &draft.calls).for_each(|call| _ = lent.take_up(call));
            let kernels: &Kernels = lent;
            move |index, draft: &mut Draft| resolve(kernels, index, draft)
        })?;
        require(kernels, drafts.iter().flatten().flat_map(|draft| &draft.calls), in_capture)?;

        let (mut nodes, mut layout) = (Vec::with_capacity(drafts.len()), base.map(|base| &base.layout));
        for (index, draft) in drafts.into_iter().enumerate() {
            let old = base.map(|base| &base.nodes[index]);
            let Some(mut draft) = draft else {
                nodes.push(old.expect("without an earlier plan every node is stale").clone());
                continue;
            };
            resolve(kernels, index, &mut draft)?;
            assert!(draft.calls.is_empty(), "every call has been required");
            // A delivery that turns into a copy, or stops being one, gains or loses a buffer.
            layout = layout.filter(|layout| old.is_some_and(|old| layout.survives(old, &draft.node)));
            nodes.push(Arc::new(draft.node));
        }
        let layout = layout.cloned().map_or_else(|| lay_out(model, &inputs, &nodes), Ok)?;
        let mut outputs = Vec::new();
        for tensor in deliveries(model, &nodes) {
            outputs.extend([tensor.bytes(), tensor.shape.len()].iter().chain(&tensor.shape));
        }
        let mut plan = Self { id, key: key.clone(), inputs, nodes, layout, outputs, merged: Err(Arc::default()) };
        if let Some(merged) = base.and_then(|base| plan.merged_as_in(base)) {
            if let Some(amended) = merged.as_ref().ok().filter(|_| cfg!(debug_assertions)) {
                let whole = plan.merge(model, Resources { target, kernels, faults, in_capture })?;
                assert!(
                    whole.is_ok_and(|whole| whole.launches().eq(amended.launches())),
                    "merging again must give the same"
                );
            }
            plan.merged = merged;
        } else if target.persistent {
            plan.merged = plan.merge(model, Resources { target, kernels, faults, in_capture })?;
        }
        Ok(plan)
    }

    /// What [`Plan::merge`] would give, if `base` differs only in ways that cannot change its runs: all launches name and
    /// write the same buffers, and phases differ at most in numbers. A growing mask or another cache changes no more.
    fn merged_as_in(&self, base: &Plan) -> Option<Merging> {
        let changed = || (0..self.nodes.len()).filter(|&index| !Arc::ptr_eq(&self.nodes[index], &base.nodes[index]));
        let matters = |index: usize| {
            let (new, old) = (&self.nodes[index], &base.nodes[index]);
            let mut launches = new.templates.iter().zip(&old.templates);
            let is_alike = match (&new.phase, &old.phase) {
                (Some(new), Some(old)) => new.is_renumbered(old),
                (new, old) => new.is_none() && old.is_none(),
            };
            !is_alike || launches.any(|(new, old)| new.written != old.written)
        };
        (Arc::ptr_eq(&self.layout, &base.layout) && !changed().any(matters)).then(|| {
            let merged = base.merged.as_ref().map_err(Arc::clone)?;
            let nodes = merging::renumbered(&merged.nodes, &base.nodes, &self.nodes, changed());
            Ok(self.with_runs(nodes, merged.layout.clone()))
        })
    }

    fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.nodes.iter().flat_map(|node| &node.templates).map(|template| &template.launch)
    }

    fn merge(&self, model: &Model, resources: Resources<'_>) -> Result<Merging> {
        let Resources { target, kernels, faults, in_capture } = resources;
        let launches: Vec<_> = self.nodes.iter().map(|node| (&**node, &*node.templates)).collect();
        let found = match merging::find(model, target, &launches) {
            Ok(found) => found,
            Err(reason) => return Ok(Err(reason)),
        };
        require(kernels, found.iter().flat_map(|run| &run.merged.calls), in_capture)?;
        let mut nodes = self.nodes.clone();
        for run in found {
            merging::apply(&mut nodes, run, |call, node| {
                let kernel = kernels.get(&call).expect("it has been required");
                Template::new(call, kernel, &model.nodes[node], target, faults)
            })?;
        }
        let layout = lay_out(model, &self.inputs, &nodes)?;
        Ok(Ok(self.with_runs(nodes, layout)))
    }

    fn with_runs(&self, nodes: Vec<Arc<PlannedNode>>, layout: Arc<Layout>) -> Box<Plan> {
        let (key, inputs, outputs, merged) = (PlanKey::default(), Vec::new(), Vec::new(), Err(Arc::default()));
        Box::new(Self { id: self.id, key, inputs, nodes, layout, outputs, merged })
    }

    /// What a step needs, whichever way it is bound.
    pub fn arena_bytes(&self) -> usize {
        self.layout.arena_bytes.max(self.merged.as_ref().map_or(0, |merged| merged.layout.arena_bytes))
    }

    /// The shape and the bytes of each output.
    pub fn outputs(&self) -> impl Iterator<Item = (&[usize], usize)> {
        let mut rest = &self.outputs[..];
        std::iter::from_fn(move || {
            let (&[bytes, rank], after) = rest.split_first_chunk()?;
            let shape;
            (shape, rest) = after.split_at(rank);
            Some((shape, bytes))
        })
    }
}

fn require<'a>(kernels: &mut Kernels, calls: impl Iterator<Item = &'a Call> + Clone, in_capture: bool) -> Result<()> {
    if in_capture && !calls.clone().all(|call| kernels.has(call)) {
        return Err(Capture::refusal("kernels cannot be compiled", "run once with these shapes before it"));
    }
    kernels.require(calls)
}

fn lay_out(model: &Model, inputs: &[Arc<Tensor>], nodes: &[Arc<PlannedNode>]) -> Result<Arc<Layout>> {
    let arguments = inputs.iter().map(|input| &**input).chain(deliveries(model, nodes));
    let buffers = arguments.map(|tensor| tensor.place.expect("arguments are on the device").buffer);
    Ok(Arc::new(Layout::new(model.values.len(), nodes, buffers)?))
}

/// What each node would do in a step. This needs no kernels.
pub(crate) fn drafts(model: &Model, key: &PlanKey, target: &Target) -> Result<Vec<Draft>> {
    let mut stale = vec![true; model.nodes.len()];
    let inputs = input_tensors(model, key, None, &mut stale);
    let sources = Sources { model, target, inputs: &inputs, base: None };
    let drafts = drafts::draft(sources, stale, None, |_| |_, _: &mut Draft| Ok(()))?;
    Ok(drafts.into_iter().flatten().collect())
}

fn deliveries<'a>(model: &Model, nodes: &'a [Arc<PlannedNode>]) -> impl Iterator<Item = &'a Tensor> + use<'a> {
    nodes[model.first_delivery()..].iter().map(|node| node.outputs[0].as_ref().expect("a delivery has an output"))
}

fn input_tensors(model: &Model, key: &PlanKey, base: Option<&Plan>, stale: &mut [bool]) -> Vec<Arc<Tensor>> {
    let mut old = base.map(|base| base.key.inputs(model).zip(&base.inputs));
    let tensors = model.inputs.iter().zip(key.inputs(model)).map(|(input, (shape, elements))| {
        if let Some((old_key, tensor)) = old.as_mut().and_then(Iterator::next)
            && old_key == (shape, elements)
        {
            return tensor.clone();
        }
        model.mark_readers(input.value, stale);
        let known = input.known.then(|| elements.iter().map(|&element| element as i64).collect());
        Arc::new(Tensor { known, ..Tensor::new(input.dtype, shape, Buffer::Value(input.value).into()) })
    });
    tensors.collect()
}
