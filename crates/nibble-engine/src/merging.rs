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
    for index in range {
        let node = &*nodes[index];
        let Some(phase) = &node.phase else { continue };
        let (kept, replaced) = node.templates.split_at(kept(node, &node.templates).len());
        let timed = replaced[replaced.len() - phase.timed()..].iter();
        phases.extend(timed.map(|main| PhaseOrigin { node: index, name: main.name, traffic: main.traffic }));
        in_place.extend(&node.in_place);
        let (buffers, templates, in_place) = (node.buffers.clone(), kept.to_vec(), node.in_place.clone());
        nodes[index] = Arc::new(PlannedNode { buffers, templates, in_place, ..PlannedNode::default() });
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

/// The scratch of a run that ends with this node.
fn scratch_of(index: usize, node: &PlannedNode) -> Buffer {
    Buffer::Scratch { node: index, index: node.buffers.len() }
}
