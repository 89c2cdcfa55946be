//! Finds the runs of a plan's nodes that the one-kernel step can take, and makes the plan in which it does.
//!
//! Launches between the phases of a run, such as the copies of past caches, move ahead of it. One that needs a result of
//! the run ends it.

use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::Result;
use nibble_ops::{Buffer, Call, Merged, Phase, Run, Target};
use rustc_hash::FxHashMap;

use crate::drafts::{Draft, PlannedNode};
use crate::model::Model;
use crate::template::{PhaseOrigin, Template};

/// A launch of its own costs about what this many phases gain.
const LEAST_PHASES: usize = 9;

/// What a launch names, before or after its kernel is at hand.
pub(crate) trait Footprint {
    fn named(&self) -> impl Iterator<Item = Buffer>;
    fn written(&self) -> impl Iterator<Item = Buffer>;
}

impl Footprint for Template {
    fn named(&self) -> impl Iterator<Item = Buffer> {
        self.buffers()
    }
    fn written(&self) -> impl Iterator<Item = Buffer> {
        self.written.iter().copied()
    }
}

impl Footprint for Call {
    fn named(&self) -> impl Iterator<Item = Buffer> {
        self.buffers().map(|(buffer, _)| buffer)
    }
    fn written(&self) -> impl Iterator<Item = Buffer> {
        self.buffers().filter_map(|(buffer, written)| written.then_some(buffer))
    }
}

/// A run: its nodes from the first phase to the last, and their launches.
pub(crate) struct Found {
    pub nodes: RangeInclusive<usize>,
    pub merged: Merged,
}

/// The launches of a node that its phase does not stand for.
fn kept<'a, L>(node: &PlannedNode, launches: &'a [L]) -> &'a [L] {
    &launches[..launches.len() - node.phase.as_ref().map_or(0, |phase| phase.replaces)]
}

/// All runs that are worth a launch; or why there is none.
pub(crate) fn find<L: Footprint>(
    model: &Model,
    target: &Target,
    nodes: &[(&PlannedNode, &[L])],
) -> Result<Vec<Found>, Arc<str>> {
    if nodes.iter().filter(|(node, _)| node.phase.is_some()).count() < LEAST_PHASES {
        return Err("the step has more than 8 tokens, or too few products with quantised weights".into());
    }
    let mut last_use = FxHashMap::default();
    for (index, (node, launches)) in nodes.iter().enumerate() {
        let delivered = node.outputs.iter().filter(|_| index >= model.first_delivery());
        let delivered = delivered.filter_map(|output| Some(output.as_ref()?.place?.buffer));
        last_use.extend(launches.iter().flat_map(L::named).chain(delivered).map(|buffer| (buffer, index)));
    }
    let outlives = |buffer, node| last_use.get(&buffer).is_some_and(|&last| last > node);

    let (mut found, mut next) = (Vec::new(), 0);
    // The longest run that was too short, and the node that ended it.
    let mut obstacle = (0, next, "is no phase");
    let starts = |index: &usize| nodes[*index].0.phase.as_deref().is_some_and(Phase::is_product);
    while let Some(start) = (next..nodes.len()).find(starts) {
        let (mut run, mut members) = (Run::default(), Vec::new());
        let end = (start..nodes.len()).find_map(|index| {
            let (node, launches) = nodes[index];
            if !kept(node, launches).iter().all(|launch| run.allows_ahead(launch.named(), launch.written())) {
                return Some((index, "is no phase"));
            }
            let refusal = run.push(node.phase.as_ref()?).err();
            members.extend(refusal.is_none().then_some(index));
            refusal.map(|reason| (index, reason))
        });
        run.close(|buffer, length| outlives(buffer, members[length - 1]));
        let length = run.phases().len();
        next = members[length.saturating_sub(1)] + 1;
        if length >= LEAST_PHASES {
            let last = next - 1;
            let merged = run.merge(target, scratch_of(last, nodes[last].0), |buffer| outlives(buffer, last));
            found.push(Found { nodes: start..=last, merged });
        } else if let Some((node, reason)) = end.filter(|_| members.len() > obstacle.0) {
            obstacle = (members.len(), node, reason);
        }
    }
    let (_, node, reason) = obstacle;
    if found.is_empty() { Err(format!("{} {reason}", model.nodes[node].label).into()) } else { Ok(found) }
}

/// All calls that a step with these drafts needs.
pub(crate) fn calls(model: &Model, target: &Target, drafts: Vec<Draft>) -> Vec<Call> {
    let nodes: Vec<_> = drafts.iter().map(|draft| (&draft.node, &*draft.calls)).collect();
    let runs = find(model, target, &nodes).unwrap_or_default();
    // The one-kernel step takes longest to compile.
    runs.into_iter().flat_map(|run| run.merged.calls).chain(drafts.into_iter().flat_map(|draft| draft.calls)).collect()
}

/// Takes from a run's nodes the launches that their phases stand for, and gives the last node those of the run. A node
/// without a phase stays as it is. `resolve` makes a call's template.
pub(crate) fn apply(
    nodes: &mut [Arc<PlannedNode>],
    Found { nodes: range, merged }: Found,
    mut resolve: impl FnMut(Call, usize) -> Result<Template>,
) -> Result<()> {
    let (last, mut phases, mut in_place) = (*range.end(), Vec::new(), Vec::new());
    let mut records_at = merged.records_at.into_iter();
    for index in range {
        let node = &*nodes[index];
        let Some(phase) = &node.phase else { continue };
        let record_at = records_at.next().expect("each phase has a record");
        phases.extend(timed(node, phase).map(|main| PhaseOrigin {
            node: index,
            name: main.name,
            traffic: main.traffic,
            record_at,
        }));
        in_place.extend(&node.in_place);
        nodes[index] = Arc::new(without_phase(node));
    }
    let node = Arc::get_mut(&mut nodes[last]).expect("a run ends with a phase, whose node is new");
    node.buffers.push((scratch_of(last, node), merged.scratch_bytes));
    node.in_place = in_place;
    let [clear, step] = merged.calls;
    let traffic = phases.iter().map(|phase| phase.traffic).sum();
    node.templates.push(resolve(clear, last)?);
    node.templates.push(Template { phases: Some(phases.into()), traffic, ..resolve(step, last)? });
    Ok(())
}

/// The nodes of a plan with runs, from the `merged` ones of an earlier plan. The `changed` among its `old` nodes differ from
/// the `new` ones in nothing that decides the runs. Those that have a phase are mixers, so none is the last of its run.
pub(crate) fn renumbered(
    merged: &[Arc<PlannedNode>],
    old: &[Arc<PlannedNode>],
    new: &[Arc<PlannedNode>],
    changed: impl Iterator<Item = usize>,
) -> Vec<Arc<PlannedNode>> {
    let (mut nodes, mut members) = (merged.to_vec(), Vec::new());
    for index in changed {
        let is_member = !Arc::ptr_eq(&merged[index], &old[index]);
        members.extend(is_member.then_some(index));
        nodes[index] = if is_member { Arc::new(without_phase(&new[index])) } else { new[index].clone() };
    }
    let has_run = |node: &PlannedNode| node.templates.last().is_some_and(|last| last.phases.is_some());
    for last in nodes.iter_mut().filter(|node| !members.is_empty() && has_run(node)) {
        let Some(step) = Arc::make_mut(last).templates.last_mut() else { continue };
        let origins = step.phases.as_mut().map(Arc::make_mut).unwrap_or_default();
        for origin in origins.iter_mut().filter(|origin| members.binary_search(&origin.node).is_ok()) {
            let [old, new] = [old, new].map(|nodes| &nodes[origin.node]);
            let Some((before, phase)) = old.phase.as_ref().zip(new.phase.as_ref()) else { continue };
            phase.renumber(before, &mut step.launch.params[origin.record_at..]);
            origin.traffic = timed(new, phase).map(|main| main.traffic).sum();
        }
        step.traffic = origins.iter().map(|origin| origin.traffic).sum();
    }
    nodes
}

/// The launches of a node whose work the profile shows as phases.
fn timed<'a>(node: &'a PlannedNode, phase: &Phase) -> impl Iterator<Item = &'a Template> {
    node.templates[node.templates.len() - phase.timed()..].iter()
}

/// What is left of a node whose phase has joined a run.
fn without_phase(node: &PlannedNode) -> PlannedNode {
    let (buffers, in_place) = (node.buffers.clone(), node.in_place.clone());
    PlannedNode { buffers, templates: kept(node, &node.templates).to_vec(), in_place, ..PlannedNode::default() }
}

/// The scratch of a run that ends with this node.
fn scratch_of(index: usize, node: &PlannedNode) -> Buffer {
    Buffer::Scratch { node: index, index: node.buffers.len() }
}
