//! What a rule sees of the graph, and the loop that applies it.

use crate::{Attribute, Attributes, Constant, Graph, INTERNAL_DOMAIN, Linear, Node, ValueId};

/// Returns the replacement for the site's node, or `None` and leaves the nodes alone. It never matches its own result.
pub(super) type Rule = for<'a> fn(&mut Site<'_, 'a>) -> Option<Vec<Node<'a>>>;

/// One node of a graph, with the links between all nodes.
pub(super) struct Site<'g, 'a> {
    pub graph: &'g mut Graph<'a>,
    pub at: usize,
    /// By value: the node that computes it.
    producers: Vec<Option<usize>>,
    /// By value: how many input slots and graph outputs name it.
    uses: Vec<usize>,
}

pub(super) fn apply(graph: &mut Graph<'_>, rule: Rule) {
    let mut site = Site { graph, at: 0, producers: Vec::new(), uses: Vec::new() };
    site.link();
    while site.at < site.graph.nodes.len() {
        let Some(replacement) = rule(&mut site) else {
            site.at += 1;
            continue;
        };
        site.graph.nodes.splice(site.at..=site.at, replacement);
        let before = site.graph.nodes.len();
        site.graph.drop_dead_nodes();
        site.at = site.at.saturating_sub(before - site.graph.nodes.len());
        site.link();
    }
}

impl<'a> Site<'_, 'a> {
    pub fn node(&self) -> &Node<'a> {
        &self.graph.nodes[self.at]
    }

    /// The site's node, if it is this operator.
    pub fn node_of(&self, domain: &str, op_type: &str) -> Option<&Node<'a>> {
        Some(self.node()).filter(|node| node.is(domain, op_type))
    }

    /// The place in the graph's order of the node that computes a value.
    pub fn position(&self, id: ValueId) -> Option<usize> {
        self.producers[id.0]
    }

    pub fn producer(&self, id: ValueId) -> Option<&Node<'a>> {
        Some(&self.graph.nodes[self.position(id)?])
    }

    /// The producer of a value that is named exactly `uses` times, so that a pattern with as many readers owns it.
    pub fn private_producer(&self, id: ValueId, uses: usize) -> Option<&Node<'a>> {
        self.producer(id).filter(|_| self.uses[id.0] == uses)
    }

    pub fn constant(&self, id: ValueId) -> Option<&Constant<'a>> {
        self.graph[id].constant.as_ref()
    }

    /// The elements of an input that is an integer constant.
    pub fn integers(&self, node: &Node<'_>, slot: usize) -> Option<Vec<i64>> {
        self.constant(node.input(slot)?)?.to_integers()
    }

    /// Whether `axis` is surely the last axis of a value.
    pub fn is_last_axis(&self, id: ValueId, axis: i64) -> bool {
        axis == -1 || self.graph[id].shape.as_ref().is_some_and(|shape| axis == shape.len() as i64 - 1)
    }

    /// The value behind a transposition of a matrix, if there is one, and whether there is.
    pub fn behind_transpose(&self, id: ValueId) -> (ValueId, bool) {
        let source = self.producer(id).filter(|node| node.is("", "Transpose")).and_then(|node| {
            matches!(Attributes::of(node).ints("perm").ok()?, None | Some([1, 0])).then_some(node.input(0)?)
        });
        (source.unwrap_or(id), source.is_some())
    }

    fn link(&mut self) {
        self.producers = vec![None; self.graph.values.len()];
        self.uses = vec![0; self.graph.values.len()];
        for (index, node) in self.graph.nodes.iter().enumerate() {
            node.outputs.iter().flatten().for_each(|output| self.producers[output.0] = Some(index));
            node.inputs.iter().flatten().for_each(|input| self.uses[input.0] += 1);
        }
        self.graph.outputs.iter().for_each(|output| self.uses[output.0] += 1);
    }
}

/// The description of a node that is an internal `Linear` or `Lookup`, as `op_type` says.
pub(super) fn description<'n>(node: &'n Node<'_>, op_type: &str) -> Option<&'n Linear> {
    match node.attributes.get("linear") {
        Some(Attribute::Linear(linear)) if node.is(INTERNAL_DOMAIN, op_type) => Some(linear),
        _ => None,
    }
}

/// The description of a `Linear` with nothing fused around it but biases.
pub(super) fn plain_linear<'n>(node: &'n Node<'_>) -> Option<&'n Linear> {
    description(node, "Linear").filter(|linear| {
        linear.norm.is_none() && linear.gate.is_none() && linear.side.is_none() && node.inputs.len() == 1
    })
}

/// A `Linear` or `Lookup` node.
pub(super) fn described<'a>(
    name: &str,
    op_type: &str,
    inputs: &[ValueId],
    output: ValueId,
    linear: Linear,
) -> Node<'a> {
    Node::new(name, INTERNAL_DOMAIN, op_type, inputs.iter().copied(), [output])
        .with("linear", Attribute::Linear(linear))
}

/// The inputs of a commutative operator, in both orders.
pub(super) fn either_order(node: &Node<'_>) -> Option<[(ValueId, ValueId); 2]> {
    let (a, b) = (node.input(0)?, node.input(1)?);
    Some([(a, b), (b, a)])
}
