//! Merges the small nodes of a hybrid's layers into fewer launches. No result changes by a bit.

use std::collections::HashMap;

use nibble_graph::{Attributes, DataType, Graph, INTERNAL_DOMAIN, MICROSOFT_DOMAIN, Node, ValueId};

use super::settings::{BIAS, FUSED, Form, QUERY_FACTOR, RATE, Settings};

/// The absorbed nodes stay in the graph, and are dead unless something else reads them.
pub(crate) fn fuse(graph: &mut Graph<'_>) {
    let producers = producers(graph);
    for index in 0..graph.nodes.len() {
        let (matcher, node) = (Matcher { graph, producers: &producers }, &graph.nodes[index]);
        let fused = matcher.delta_rule(node).or_else(|| matcher.rotation(node)).or_else(|| matcher.output_gate(node));
        if let Some(fused) = fused {
            graph.nodes[index] = Node { domain: INTERNAL_DOMAIN.into(), outputs: node.outputs.clone(), ..fused };
        }
    }
}

/// By value: the place of the node that computes it.
pub(super) fn producers(graph: &Graph<'_>) -> HashMap<ValueId, usize> {
    let nodes = graph.nodes.iter().enumerate();
    nodes.flat_map(|(index, node)| node.outputs.iter().flatten().map(move |&id| (id, index))).collect()
}

pub(super) struct Matcher<'g, 'a> {
    pub graph: &'g Graph<'a>,
    pub producers: &'g HashMap<ValueId, usize>,
}

impl<'g, 'a> Matcher<'g, 'a> {
    pub fn any_producer(&self, id: ValueId) -> Option<&'g Node<'a>> {
        Some(&self.graph.nodes[*self.producers.get(&id)?])
    }

    pub fn producer(&self, id: ValueId, domain: &str, op_type: &str) -> Option<&'g Node<'a>> {
        self.any_producer(id).filter(|node| node.is(domain, op_type))
    }

    pub fn integers(&self, id: ValueId) -> Option<Vec<i64>> {
        self.graph[id].constant.as_ref()?.to_integers()
    }

    /// The input of a Reshape in which 0 keeps an axis, and its constant request.
    pub fn reshape(&self, id: ValueId) -> Option<(ValueId, Vec<i64>)> {
        let node = self.producer(id, "", "Reshape")?;
        node.input(0)
            .zip(self.integers(node.input(1)?))
            .filter(|_| matches!(Attributes::of(node).int("allowzero", 0), Ok(0)))
    }

    /// The input of a Reshape that keeps the first two axes, and the sizes that it asks for after them.
    pub fn regrouped(&self, id: ValueId) -> Option<(ValueId, Vec<i64>)> {
        let (source, request) = self.reshape(id)?;
        Some((source, request.strip_prefix(&[0, 0])?.to_vec()))
    }

    /// The tensor whose heads have unit length in `id`, with their number and size.
    fn before_unit_length(&self, id: ValueId) -> Option<(ValueId, i64, i64)> {
        let (normed, packed) = self.regrouped(id)?;
        let norm = self.producer(normed, "", "LpNormalization")?;
        let attributes = Attributes::of(norm);
        let of_heads = matches!((attributes.int("p", 2), attributes.int("axis", -1)), (Ok(2), Ok(-1 | 3)));
        let (source, split) = self.regrouped(norm.input(0)?)?;
        let &[heads @ (1..), size @ (1..)] = &split[..] else { return None };
        let width = heads.checked_mul(size)?;
        let same_shape = packed == [width] && self.graph[source].shape.as_ref()?.len() == 3;
        (of_heads && same_shape).then_some((source, heads, size))
    }

    /// An MRotaryEmbedding in fp32 between a Cast from a 16-bit type and one back to it.
    fn rotation(&self, cast: &Node<'a>) -> Option<Node<'a>> {
        let rotated = cast.input(0).filter(|&id| cast.is("", "Cast") && self.graph[id].dtype == DataType::F32)?;
        let mut rotation = self.producer(rotated, MICROSOFT_DOMAIN, "MRotaryEmbedding")?.clone();
        let source = self.producer(rotation.input(0)?, "", "Cast")?.input(0)?;
        let dtype = self.graph[source].dtype;
        rotation.inputs[0] = Some(source);
        (dtype.is_half() && self.graph[cast.output(0)?].dtype == dtype).then_some(rotation)
    }

    /// A product with the Sigmoid of heads that a Reshape has packed.
    fn output_gate(&self, product: &Node<'a>) -> Option<Node<'a>> {
        let x = product.input(0).filter(|_| product.is("", "Mul"))?;
        let packed = self.producer(product.input(1)?, "", "Sigmoid")?.input(0)?;
        let (gate, _) = self.regrouped(packed)?;
        let shape = self.producer(packed, "", "Reshape")?.input(1)?;
        Some(Node::new(&product.name, INTERNAL_DOMAIN, "OutputGate", [x, gate, shape], []))
    }

    /// A LinearAttention with its gates and the normalisation of its queries and keys.
    fn delta_rule(&self, node: &Node<'a>) -> Option<Node<'a>> {
        let Settings { form: Form::Packed { query_heads, heads, fused: false }, slots, .. } =
            Settings::of(self.graph, node).ok()?
        else {
            return None;
        };
        let gates = self.producer(node.input(slots.decay)?, MICROSOFT_DOMAIN, "LinearAttentionGate")?;
        let one_gate_a_head = self.graph[gates.input(1)?].shape.as_deref()? == [Some(heads)];
        let both_gates = [gates.output(0), gates.output(1)] == [node.input(slots.decay), Some(node.input(slots.beta)?)];
        let (query, factor) = match self.producer(node.input(0)?, "", "Mul") {
            Some(product) => (product.input(0)?, product.input(1)),
            None => (node.input(0)?, None),
        };
        let scalar = |id: ValueId| self.graph[id].constant.as_ref().is_some_and(|c| matches!(c.shape[..], [] | [1]));
        let (query, normed_heads, query_size) = self.before_unit_length(query)?;
        let (key, _, key_size) = self.before_unit_length(node.input(1)?)?;
        let same_heads = usize::try_from(normed_heads) == Ok(query_heads) && query_size == key_size;
        (one_gate_a_head && both_gates && same_heads && factor.is_none_or(scalar)).then(|| {
            let mut inputs = node.inputs.clone();
            inputs.resize(QUERY_FACTOR + 1, None);
            (inputs[0], inputs[1], inputs[QUERY_FACTOR]) = (Some(query), Some(key), factor);
            for (to, from) in [(slots.decay, 0), (BIAS, 1), (RATE, 2), (slots.beta, 3)] {
                inputs[to] = gates.input(from);
            }
            Node { op_type: FUSED.into(), inputs, ..node.clone() }
        })
    }
}
