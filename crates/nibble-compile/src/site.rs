//! The matcher: what a rule sees of the graph, and the sweep that applies it.
//!
//! A rule looks at one node, its site, and returns the nodes that take its place. They may compute values that other
//! nodes computed until then. A node is dropped once nothing reads what it still computes, so a rule never deletes
//! anything, and a value that others read stays. A replacement costs only as much as the nodes that it touches.

use nibble_graph::nodes::Case;
use nibble_graph::{Attributes, Constant, Graph, Node, ValueId};

use crate::links::Nodes;
pub(crate) use crate::links::Position;

/// `None` leaves the node alone. The new nodes may read only what is computed before the site.
pub(crate) type Replacement<'a> = Option<Vec<Node<'a>>>;

/// One node of a graph, with the links between all nodes.
pub(crate) struct Site<'g, 'a> {
    /// For its values. Its nodes are in here until the sweep ends.
    pub graph: &'g mut Graph<'a>,
    pub at: Position,
    nodes: Nodes<'a>,
}

/// Tries the rule on each node in turn, but not on the nodes that it makes.
pub(crate) fn rewrite<'a>(graph: &mut Graph<'a>, mut rule: impl FnMut(&mut Site<'_, 'a>) -> Replacement<'a>) {
    let count = graph.nodes.len();
    let mut site = Site { nodes: Nodes::take(graph), graph, at: Position::original(0) };
    for at in (0..count).map(Position::original) {
        site.at = at;
        if let Some(replacement) = site.nodes.get(at).is_some().then(|| rule(&mut site)).flatten() {
            site.nodes.replace(at, replacement);
        }
    }
    site.graph.nodes = site.nodes.in_order();
}

/// Walking the graph.
impl<'a> Site<'_, 'a> {
    pub fn node(&self) -> &Node<'a> {
        self.node_at(self.at)
    }

    /// The site's node, if it is this operator.
    pub fn node_of(&self, domain: &str, op_type: &str) -> Option<&Node<'a>> {
        Some(self.node()).filter(|node| node.is(domain, op_type))
    }

    /// The site's node, if it is a typed one of this kind.
    pub fn typed<T: Case>(&self) -> Option<&T> {
        self.node().as_typed()
    }

    /// A replacement of one typed node under the site's name.
    pub fn becomes(&self, typed: impl Case) -> Replacement<'a> {
        Some(vec![Node::from_typed(&self.node().name, typed)])
    }

    pub fn node_at(&self, at: Position) -> &Node<'a> {
        self.nodes.get(at).expect("a rule is given the positions of live nodes only")
    }

    /// Where the node that computes a value is.
    pub fn position(&self, id: ValueId) -> Option<Position> {
        self.nodes.links(id).producer
    }

    pub fn producer(&self, id: ValueId) -> Option<&Node<'a>> {
        Some(self.node_at(self.position(id)?))
    }

    /// The producer, if it is this operator.
    pub fn producer_of(&self, id: ValueId, domain: &str, op_type: &str) -> Option<&Node<'a>> {
        self.producer(id).filter(|node| node.is(domain, op_type))
    }

    /// The producer of a value that is named exactly `uses` times, so that a pattern with as many readers owns it.
    pub fn private_producer(&self, id: ValueId, uses: usize) -> Option<&Node<'a>> {
        self.producer(id).filter(|_| self.nodes.links(id).uses as usize == uses)
    }

    /// The nodes that read a value, each once and in order. Not for every layer to ask of a value that all layers read.
    pub fn readers(&self, id: ValueId) -> Vec<(Position, &Node<'a>)> {
        let mut readers: Vec<_> = self.nodes.readers(id).collect();
        readers.sort_by_key(|reader| reader.0);
        readers.dedup_by_key(|reader| reader.0);
        readers
    }

    /// The one reader of a value that is named once and is no output of the graph.
    pub fn only_reader(&self, id: ValueId) -> Option<&Node<'a>> {
        (self.nodes.links(id).uses == 1).then(|| Some(self.readers(id).first()?.1))?
    }

    pub fn is_output(&self, id: ValueId) -> bool {
        self.nodes.links(id).is_output
    }
}

/// Constants, shapes and views.
impl<'a> Site<'_, 'a> {
    pub fn constant(&self, id: ValueId) -> Option<&Constant<'a>> {
        self.graph[id].constant.as_ref()
    }

    /// The elements of an integer constant.
    pub fn integers(&self, id: impl Into<Option<ValueId>>) -> Option<Vec<i64>> {
        self.constant(id.into()?)?.to_integers()
    }

    /// Whether `axis` is surely the last axis of a value.
    pub fn is_last_axis(&self, id: ValueId, axis: i64) -> bool {
        axis == -1 || self.graph[id].shape.as_ref().is_some_and(|shape| axis == shape.len() as i64 - 1)
    }

    /// The value behind a transposition of a matrix, if there is one, and whether there is.
    pub fn behind_transpose(&self, id: ValueId) -> (ValueId, bool) {
        let source = self.producer_of(id, "", "Transpose").and_then(|node| {
            matches!(Attributes::of(node).ints("perm").ok()?, None | Some([1, 0])).then_some(node.input(0)?)
        });
        (source.unwrap_or(id), source.is_some())
    }

    /// The input of a Reshape in which 0 keeps an axis, and its constant request.
    pub fn reshape(&self, id: ValueId) -> Option<(ValueId, Vec<i64>)> {
        let node = self.producer_of(id, "", "Reshape")?;
        let keeps = matches!(Attributes::of(node).int("allowzero", 0), Ok(0));
        node.input(0).zip(self.integers(node.input(1))).filter(|_| keeps)
    }

    /// The input of a Reshape that keeps the first two axes, and the sizes that it asks for after them.
    pub fn regrouped(&self, id: ValueId) -> Option<(ValueId, Vec<i64>)> {
        self.regrouped_after(id, 2)
    }

    /// The same for one that keeps the first `kept` axes.
    pub fn regrouped_after(&self, id: ValueId, kept: usize) -> Option<(ValueId, Vec<i64>)> {
        let (source, request) = self.reshape(id)?;
        Some((source, request.strip_prefix(&vec![0; kept][..])?.to_vec()))
    }

    /// The two inputs of a Squeeze or an Unsqueeze, if it takes or adds just the first axis.
    pub fn first_axis_view(&self, id: ValueId, op_type: &str) -> Option<[ValueId; 2]> {
        let node = self.producer_of(id, "", op_type)?;
        (self.integers(node.input(1))? == [0]).then_some([node.input(0)?, node.input(1)?])
    }
}

/// The inputs of a commutative operator, in both orders.
pub(crate) fn either_order(node: &Node<'_>) -> Option<[(ValueId, ValueId); 2]> {
    let (a, b) = (node.input(0)?, node.input(1)?);
    Some([(a, b), (b, a)])
}
