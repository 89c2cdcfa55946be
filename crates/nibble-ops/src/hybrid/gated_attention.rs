//! Moves the norms, the rotations and the output gate of a hybrid's full-attention layer into its attention node.
//!
//! The positions and lengths of such layers are then checked first of all, so that no state has to wait for them.

use std::collections::HashSet;

use nibble_graph::{Attributes, DataType, Graph, INTERNAL_DOMAIN, Node, ValueId};

use super::fusion::{Matcher, producers};
use crate::attention::gated::{Surroundings, absorb};
use crate::rotary::{CHECK, Sections};

/// Runs after [`super::fusion::fuse`], on a graph without dead nodes.
pub(crate) fn fuse(graph: &mut Graph<'_>) {
    let producers = producers(graph);
    let mut checks: Vec<Node<'_>> = Vec::new();
    for index in 0..graph.nodes.len() {
        let Some((at, mut around)) = (Matcher { graph, producers: &producers }).surroundings(index) else { continue };
        let [positions, cos, _] = around.tables;
        let (name, query) = (graph.nodes[at].name.clone(), graph.nodes[at].input(0));
        let known =
            checks.iter().find(|check| check.inputs == [Some(positions), Some(cos)]).and_then(|check| check.output(0));
        let checked = known.unwrap_or_else(|| graph.add_intermediate(format!("{name}/positions"), DataType::I64));
        around.tables[0] = checked;
        let Some(mut fused) = absorb(graph, &graph.nodes[at], &around) else { continue };
        fused.outputs[0] = graph.nodes[index].outputs[0].take();
        graph.nodes[at] = fused;
        if known.is_none() {
            checks.push(Node::new(name, INTERNAL_DOMAIN, CHECK, [positions, cos], [checked]));
        }
        // `Lengths` looks at the query for its first two axes only, which the positions share.
        for node in graph.nodes.iter_mut().filter(|node| node.is(INTERNAL_DOMAIN, "Lengths")) {
            node.inputs.iter_mut().filter(|id| **id == query).for_each(|id| *id = Some(checked));
        }
    }
    if checks.is_empty() {
        return;
    }
    for check in checks {
        let ready = graph.nodes.iter().rposition(|node| node.outputs.iter().any(|id| check.inputs.contains(id)));
        graph.nodes.insert(ready.map_or(0, |at| at + 1), check);
    }
    graph.drop_dead_nodes();
    hoist_checks(graph);
}

/// Moves the checks, and all that they depend on, to the front.
fn hoist_checks(graph: &mut Graph<'_>) {
    let mut needed = HashSet::new();
    let (mut late, mut early) = (Vec::new(), Vec::new());
    while let Some(node) = graph.nodes.pop() {
        let checks = node.is(INTERNAL_DOMAIN, "Lengths") || node.is(INTERNAL_DOMAIN, CHECK);
        if checks || node.outputs.iter().flatten().any(|id| needed.contains(id)) {
            needed.extend(node.inputs.iter().flatten().copied());
            early.push(node);
        } else {
            late.push(node);
        }
    }
    graph.nodes = late.into_iter().chain(early).rev().collect();
}

/// A query or a key on its way through its norm and its rotation.
struct Path<'g, 'a> {
    source: ValueId,
    heads: usize,
    head_size: usize,
    gain: ValueId,
    epsilon: f32,
    rotation: &'g Node<'a>,
    sections: Sections,
}

impl<'g, 'a> Matcher<'g, 'a> {
    /// The place of the attention node behind the `OutputGate` at `index`, and what it can absorb. The positions are
    /// still the model's.
    fn surroundings(&self, index: usize) -> Option<(usize, Surroundings)> {
        let product = Some(&self.graph.nodes[index]).filter(|node| node.is(INTERNAL_DOMAIN, "OutputGate"))?;
        let attended = product.input(0)?;
        let node =
            self.producer(attended, INTERNAL_DOMAIN, "Attention").filter(|node| node.output(0) == Some(attended))?;
        let (query, key) = (self.path(node.input(0)?)?, self.path(node.input(1)?)?);
        let (heads, size) = (query.heads as i64, query.head_size as i64);

        let (queries, packed) = self.regrouped(query.source)?;
        let split =
            self.producer(queries, "", "Split").filter(|split| split.outputs == [Some(queries), product.input(1)])?;
        let (both, by_head) = self.regrouped(split.input(0)?)?;
        let halves = match split.input(1) {
            Some(sizes) => self.integers(sizes)? == [size; 2],
            None => Attributes::of(split).ints("split").ok()?.is_none_or(|sizes| sizes == [size; 2]),
        };
        let interleaved = halves
            && matches!(Attributes::of(split).int("axis", 0), Ok(-1 | 3))
            && by_head == [heads, 2 * size]
            && packed == [heads * size]
            && self.integers(product.input(2)?)? == [0, 0, heads * size];

        let readers = self.graph.nodes.iter().flat_map(|node| node.inputs.iter().flatten()).chain(&self.graph.outputs);
        let suits = interleaved
            && self.has_width(both, 2 * query.heads * query.head_size)
            && self.has_width(key.source, key.heads * key.head_size)
            && (query.head_size, query.epsilon, query.sections) == (key.head_size, key.epsilon, key.sections)
            && query.rotation.inputs[1..] == key.rotation.inputs[1..]
            && readers.filter(|&&id| id == attended).count() == 1;
        let around = Surroundings {
            projections: [both, key.source],
            heads: [query.heads, key.heads],
            head_size: query.head_size,
            gains: [query.gain, key.gain],
            epsilon: query.epsilon,
            tables: [query.rotation.input(1)?, query.rotation.input(2)?, query.rotation.input(3)?],
            sections: query.sections,
        };
        suits.then_some((self.producers[&attended], around))
    }

    /// Whether a value has three axes, and this many channels as far as that is known.
    fn has_width(&self, id: ValueId, width: usize) -> bool {
        matches!(self.graph[id].shape.as_deref(), Some(&[_, _, channels]) if channels.is_none_or(|known| known == width))
    }

    /// The input of a Reshape to `[0, -1, width]`, and that width.
    fn in_rows(&self, id: ValueId) -> Option<(ValueId, usize)> {
        let (source, request) = self.reshape(id)?;
        let [0, -1, width] = request[..] else { return None };
        Some((source, width.try_into().ok()?))
    }

    fn path(&self, id: ValueId) -> Option<Path<'g, 'a>> {
        let rotation = self.producer(id, INTERNAL_DOMAIN, "MRotaryEmbedding")?;
        let (normed, width) = self.in_rows(rotation.input(0)?)?;
        let norm = self.any_producer(normed).filter(|node| node.is_rms_norm())?;
        let ((source, head_size), gain) = (self.in_rows(norm.input(0)?)?, norm.input(1)?);
        let attributes = Attributes::of(rotation);
        let size = |name| usize::try_from(attributes.int(name, 0).ok()?).ok();
        let (heads, sections) = (size("num_heads")?, Sections::read(&attributes).ok()?);
        let angles: usize = sections.sizes.iter().sum();
        let shape = |id: ValueId| Some(&self.graph[id].constant.as_ref()?.shape[..]);
        let rotated = Some(size("rotary_embedding_dim")?).filter(|&width| width > 0).unwrap_or(head_size);
        let ordinary = heads.checked_mul(head_size) == Some(width)
            && shape(gain)? == [head_size]
            && rotated == 2 * angles
            && matches!(shape(rotation.input(2)?)?, &[_, columns] if columns == angles)
            && size("interleaved")? == 0;
        let epsilon = Attributes::of(norm).float("epsilon", 1e-5).ok()?;
        ordinary.then_some(Path { source, heads, head_size, gain, epsilon, rotation, sections })
    }
}
