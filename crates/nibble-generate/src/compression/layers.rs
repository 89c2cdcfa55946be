//! Finds a model's attention nodes, and checks that their caches can be packed.

use anyhow::{Context, Result, bail, ensure};
use nibble_graph::packed;
use nibble_graph::schema::attention::slot;
use nibble_graph::{Attributes, Graph, MICROSOFT_DOMAIN, Node, ValueId};

use crate::model::Model;

const ATTENTION: &str = "GroupQueryAttention";

pub struct Layer<'g> {
    pub node: &'g Node<'g>,
    /// The name of the node's first output.
    pub output: String,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Whether its cache keeps only a window.
    pub evicts: bool,
}

/// In the order in which they run.
pub fn find<'g>(model: &Model, graph: &'g Graph<'g>) -> Result<Vec<Layer<'g>>> {
    ensure!(model.file.count_nodes(packed::OP_TYPE)? == 0, "its cache is packed already; convert the original model");
    let nodes: Vec<_> = graph.nodes.iter().filter(|node| node.is(MICROSOFT_DOMAIN, ATTENTION)).collect();
    ensure!(nodes.len() == model.file.count_nodes(ATTENTION)?, "it has a {ATTENTION} inside a subgraph or a function");
    ensure!(!nodes.is_empty(), "it has no {ATTENTION} node, the only attention whose cache can be packed");
    let layer = |node: &'g Node<'g>| {
        let output = &graph[node.output(0).context("an attention node has no output")?].name;
        Layer::new(model, graph, node, output).with_context(|| label(node, output))
    };
    nodes.into_iter().map(layer).collect()
}

fn label(node: &Node<'_>, output: &str) -> String {
    if node.name.is_empty() { format!("the node that gives {output}") } else { node.name.clone() }
}

impl<'g> Layer<'g> {
    /// What a message calls it.
    pub fn label(&self) -> String {
        label(self.node, &self.output)
    }

    fn new(model: &Model, graph: &Graph<'_>, node: &'g Node<'g>, output: &str) -> Result<Self> {
        packed::check_node(graph, node)?;
        let mut head_size = 0;
        for (past, present) in slot::PAST.into_iter().zip(slot::PRESENT) {
            let (past, present) = node.input(past).zip(node.output(present)).context("it has no cache")?;
            let state = model.signature.states.iter().find(|state| state.past.name == graph[past].name);
            let state = state.filter(|state| state.present == graph[present].name && !state.is_recurrent());
            head_size = state.context("its cache is not an input and an output of the model")?.shape(1, 0, 0)[3];
            [past, present].into_iter().try_for_each(|id| check_private(graph, node, id))?;
        }
        packed::padded_head_size(head_size)?;
        let count = |name| Attributes::of(node).required_int(name).map(|count| count as usize);
        Ok(Self {
            node,
            output: output.into(),
            heads: count("num_heads")?,
            kv_heads: count("kv_num_heads")?,
            head_size,
            evicts: Attributes::of(node).switch("sliding_window_cache", false)?,
        })
    }
}

fn check_private(graph: &Graph<'_>, owner: &Node<'_>, id: ValueId) -> Result<()> {
    let name = &graph[id].name;
    let reads = |node: &&Node<'_>| node.inputs.contains(&Some(id)) || node.branch_inputs().any(|input| input == name);
    match graph.nodes.iter().filter(reads).find(|node| node.outputs != owner.outputs) {
        Some(reader) => bail!("a {} node also reads its cache {name}, and would get packed bytes", reader.op_type),
        None => Ok(()),
    }
}
