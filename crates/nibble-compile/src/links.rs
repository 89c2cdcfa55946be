//! A graph's nodes during one sweep of a rule, and the links between them.
//!
//! Most rules find nothing to do in a given model, and few ask for a value's readers. So links and readers are each
//! worked out when they are first needed. A large graph does not fit the processor's caches, and every walk counts.

use std::cell::OnceCell;

use nibble_graph::{Graph, Node, ValueId};

/// Names a node during one sweep. Nodes that run earlier compare as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Position {
    /// The index that the node, or the one that it replaced, had when the sweep began.
    origin: u32,
    /// Into [`Nodes::all`].
    index: u32,
}

impl Position {
    pub fn original(index: usize) -> Self {
        Self { origin: index as u32, index: index as u32 }
    }
}

/// Of one value.
#[derive(Clone, Copy, Default)]
pub(crate) struct Links {
    pub producer: Option<Position>,
    /// How many input slots and graph outputs name the value.
    pub uses: u32,
    pub is_output: bool,
}

pub(crate) struct Nodes<'a> {
    /// The original nodes, then the new ones. A dropped one is `None`.
    all: Vec<Option<Node<'a>>>,
    new: Vec<Position>,
    outputs: Vec<ValueId>,
    links: OnceCell<ByValue<Links>>,
    /// Dropped nodes stay listed, since taking one out would mean a search.
    readers: OnceCell<ByValue<Vec<Position>>>,
}

impl<'a> Nodes<'a> {
    pub fn take(graph: &mut Graph<'a>) -> Self {
        let all = std::mem::take(&mut graph.nodes).into_iter().map(Some).collect();
        Self { all, new: Vec::new(), outputs: graph.outputs.clone(), links: OnceCell::new(), readers: OnceCell::new() }
    }

    /// Those that are left.
    pub fn in_order(mut self) -> Vec<Node<'a>> {
        if self.new.is_empty() {
            // This moves no node until one has been dropped.
            self.all.retain(Option::is_some);
            return self.all.into_iter().map(|node| node.expect("it was retained")).collect();
        }
        let mut order: Vec<_> = self.live().map(|(at, _)| at).collect();
        order.sort();
        order.into_iter().map(|at| self.all[at.index as usize].take().expect("it is live")).collect()
    }

    /// `None` if the node has been dropped.
    pub fn get(&self, at: Position) -> Option<&Node<'a>> {
        self.all[at.index as usize].as_ref()
    }

    pub fn links(&self, id: ValueId) -> Links {
        self.all_links().0.get(id.0).copied().unwrap_or_default()
    }

    /// A node comes once for each slot in which it reads the value.
    pub fn readers(&self, id: ValueId) -> impl Iterator<Item = (Position, &Node<'a>)> {
        let readers = self.readers.get_or_init(|| self.of_all(ByValue::add_reader));
        readers.0.get(id.0).into_iter().flatten().filter_map(|&at| Some((at, self.get(at)?)))
    }

    /// Also drops the nodes of which nothing is read any longer.
    pub fn replace(&mut self, old: Position, replacement: Vec<Node<'a>>) {
        self.all_links();
        let links = self.links.get_mut().expect("they have just been worked out");
        let outputs = replacement.iter().flat_map(|node| node.outputs.iter().flatten());
        let mut maybe_dead: Vec<_> = outputs.filter_map(|&id| links.of(id).producer).collect();
        for node in replacement {
            let at = Position { origin: old.origin, index: self.all.len() as u32 };
            links.add(at, &node);
            if let Some(readers) = self.readers.get_mut() {
                readers.add_reader(at, &node);
            }
            self.all.push(Some(node));
            self.new.push(at);
            maybe_dead.push(at);
        }
        let replaced = self.all[old.index as usize].take().expect("only a live node is replaced");
        links.remove(old, &replaced, &mut maybe_dead);
        while let Some(at) = maybe_dead.pop() {
            if let Some(dead) = self.all[at.index as usize].take_if(|node| !links.is_read(at, node)) {
                links.remove(at, &dead, &mut maybe_dead);
            }
        }
    }

    /// The first call comes before any replacement, so no value has two producers yet.
    fn all_links(&self) -> &ByValue<Links> {
        self.links.get_or_init(|| {
            let mut all = self.of_all(ByValue::add);
            for &id in &self.outputs {
                let links = all.of(id);
                (links.uses, links.is_output) = (links.uses + 1, true);
            }
            all
        })
    }

    fn live(&self) -> impl Iterator<Item = (Position, &Node<'a>)> {
        let originals = (0..self.all.len() - self.new.len()).map(Position::original);
        originals.chain(self.new.iter().copied()).filter_map(|at| Some((at, self.get(at)?)))
    }

    fn of_all<T>(&self, add: impl Fn(&mut ByValue<T>, Position, &Node<'a>)) -> ByValue<T> {
        let mut table = ByValue(Vec::new());
        self.live().for_each(|(at, node)| add(&mut table, at, node));
        table
    }
}

/// It grows with the values that rules add.
struct ByValue<T>(Vec<T>);

impl<T: Default> ByValue<T> {
    fn of(&mut self, id: ValueId) -> &mut T {
        if id.0 >= self.0.len() {
            self.0.resize_with(id.0 + 1, T::default);
        }
        &mut self.0[id.0]
    }
}

impl ByValue<Vec<Position>> {
    fn add_reader(&mut self, at: Position, node: &Node<'_>) {
        node.inputs.iter().flatten().for_each(|&id| self.of(id).push(at));
    }
}

impl ByValue<Links> {
    fn add(&mut self, at: Position, node: &Node<'_>) {
        node.outputs.iter().flatten().for_each(|&id| self.of(id).producer = Some(at));
        node.inputs.iter().flatten().for_each(|&id| self.of(id).uses += 1);
    }

    /// Also notes the producers of the values that have lost their last reader.
    fn remove(&mut self, at: Position, node: &Node<'_>, maybe_dead: &mut Vec<Position>) {
        for &id in node.outputs.iter().flatten() {
            self.of(id).producer.take_if(|producer| *producer == at);
        }
        for &id in node.inputs.iter().flatten() {
            let links = self.of(id);
            links.uses -= 1;
            maybe_dead.extend(links.producer.filter(|_| links.uses == 0));
        }
    }

    /// Whether anything reads a value that this node still computes.
    fn is_read(&self, at: Position, node: &Node<'_>) -> bool {
        node.outputs.iter().flatten().map(|id| self.0[id.0]).any(|links| links.producer == Some(at) && links.uses > 0)
    }
}
