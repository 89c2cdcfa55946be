//! A node that encloses others, for a fused kernel that serves some shapes only.
//!
//! The members check the inputs and work out the outputs, as they would in the graph. Their launches stand unless the
//! enclosing operator discards them for its own.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use nibble_graph::{Attribute, Attributes, Graph, INTERNAL_DOMAIN, Node, ValueId};

use crate::{Op, Planner, Tensor};

const MEMBERS: &str = "members";

/// Puts a node with these outputs in the place of the last of `members`, which ascend, and leaves the others dead.
/// Does nothing if the rest of the graph needs more of them than that gives it. No member may hold weights.
pub(crate) fn enclose(graph: &mut Graph<'_>, members: &[usize], op_type: &str, outputs: &[Option<ValueId>]) {
    let Some(&last) = members.last() else { return };
    let nodes: Vec<_> = members.iter().map(|&index| graph.nodes[index].clone()).collect();
    let produced: HashSet<_> = nodes.iter().flat_map(|node| node.outputs.iter().flatten().copied()).collect();
    let is_lost = |id: &ValueId, at: usize| produced.contains(id) && (at < last || !outputs.contains(&Some(*id)));
    let mut others = graph.nodes.iter().enumerate().filter(|(at, _)| !members.contains(at));
    if others.any(|(at, node)| node.inputs.iter().flatten().any(|id| is_lost(id, at)))
        || graph.outputs.iter().any(|id| is_lost(id, usize::MAX))
    {
        return;
    }
    let mut seen = produced;
    let inputs = nodes.iter().flat_map(|node| node.inputs.iter().flatten().copied()).filter(|&id| seen.insert(id));
    let node = Node::new(&graph.nodes[last].name, INTERNAL_DOMAIN, op_type, inputs, []);
    members.iter().for_each(|&index| graph.nodes[index].outputs.clear());
    let enclosed = Attribute::Graph(Graph { nodes, ..Graph::default() });
    graph.nodes[last] = Node { outputs: outputs.to_vec(), ..node }.with(MEMBERS, enclosed);
}

/// The nodes that one encloses. Their values are those of its graph.
pub(crate) fn members<'n, 'a>(node: &'n Node<'a>) -> Result<&'n [Node<'a>]> {
    Ok(&Attributes::of(node).graph(MEMBERS)?.nodes)
}

struct Member {
    op: Box<dyn Op>,
    label: String,
    inputs: Vec<Option<ValueId>>,
    outputs: Vec<Option<ValueId>>,
}

pub(crate) struct Group {
    members: Vec<Member>,
    inputs: Vec<Option<ValueId>>,
    outputs: Vec<Option<ValueId>>,
    /// For [`Op::needs_known`].
    pub needs_known: Vec<usize>,
}

impl Group {
    pub fn parse(graph: &Graph<'_>, node: &Node<'_>) -> Result<Self> {
        let (mut parsed, mut needs_known) = (Vec::new(), Vec::new());
        for member in members(node)? {
            let (op, label) = (crate::parse(graph, member)?, format!("its {} '{}'", member.op_type, member.name));
            let needed = op.needs_known().iter().filter_map(|&slot| member.input(slot));
            needs_known.extend(needed.filter_map(|id| node.inputs.iter().position(|&input| input == Some(id))));
            parsed.push(Member { op, label, inputs: member.inputs.clone(), outputs: member.outputs.clone() });
        }
        Ok(Self { members: parsed, inputs: node.inputs.clone(), outputs: node.outputs.clone(), needs_known })
    }

    /// Plans the members, and returns every tensor that they read or make.
    pub fn plan(&self, planner: &mut Planner<'_>) -> Result<HashMap<ValueId, Tensor>> {
        let given = self.inputs.iter().enumerate().filter_map(|(slot, id)| id.zip(planner.optional(slot).cloned()));
        let mut values: HashMap<_, _> = given.collect();
        for Member { op, label, inputs, outputs } in &self.members {
            let tensors: Vec<_> = inputs.iter().map(|id| values.get(id.as_ref()?)).collect();
            let made = planner.nested(&**op, &tensors, outputs).with_context(|| label.clone())?;
            values.extend(outputs.iter().zip(made).filter_map(|(id, tensor)| id.zip(tensor)));
        }
        for (slot, id) in self.outputs.iter().enumerate() {
            if let Some(tensor) = id.and_then(|id| values.get(&id)) {
                planner.set_output(slot, tensor.clone());
            }
        }
        Ok(values)
    }
}
