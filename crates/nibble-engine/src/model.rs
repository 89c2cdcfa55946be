//! A graph after loading: its operators are parsed, its weights are on the device, and it borrows nothing.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nibble_device::Device;
use nibble_graph::nodes::LinearNode;
use nibble_graph::{DataType, Graph, Node, ValueId};
use nibble_ops::{Buffer, Op, Planner, Target, Tensor, WeightStore};

use crate::compile::{compile, label, name};
use crate::{Options, known};

pub(crate) struct Model {
    /// The graph's nodes, then one [`Deliver`] for each output.
    pub nodes: Vec<ModelNode>,
    pub values: Vec<ModelValue>,
    /// By value: the nodes that read it.
    pub readers: Vec<Vec<usize>>,
    pub inputs: Vec<ModelInput>,
    /// The names of the inputs, then of the outputs.
    pub argument_names: Vec<String>,
    pub weights: WeightStore,
}

pub(crate) struct ModelNode {
    pub op: Box<dyn Op>,
    pub name: Arc<str>,
    /// How errors name the node.
    pub label: Arc<str>,
    /// `None` where the slot is omitted or the operator holds it.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
}

/// Where a plan finds a value's tensor.
pub(crate) enum ModelValue {
    Unused,
    Input(usize),
    Constant(Tensor),
    Output { node: usize, slot: usize },
}

pub(crate) struct ModelInput {
    pub value: ValueId,
    pub dtype: DataType,
    /// `None` for an unknown rank, and for a symbolic axis.
    pub declared_shape: Option<Vec<Option<usize>>>,
    /// Whether its elements are read back at every step, because a shape depends on them.
    pub known: bool,
}

impl Model {
    pub fn load(mut graph: Graph<'_>, device: &Arc<dyn Device>, target: &Target, options: &Options) -> Result<Self> {
        let mut ops = compile(&mut graph, target)?;
        let trace = known::trace(&graph, &ops);
        if let Some(unknowable) = trace.unknowable.first() {
            return Err(unknowable.error(&graph));
        }
        let mut weights =
            WeightStore::new(device.clone(), target.clone(), options.kernel_origin(), options.share_weights);
        for (node, op) in graph.nodes.iter().zip(&mut ops) {
            op.load(&graph, &mut weights).with_context(|| label(&graph, node))?;
        }

        let mut nodes: Vec<ModelNode> = graph.nodes.iter().zip(ops).map(|(node, op)| own(&graph, node, op)).collect();
        let mut arguments: HashSet<ValueId> = graph.inputs.iter().copied().collect();
        // In some steps a product's norm lies where the node before has handed it over.
        let products = graph.nodes.iter().filter_map(Node::as_typed::<LinearNode>);
        let handed_over: HashMap<_, _> = products.filter_map(|node| node.normalized.zip(node.handed_over)).collect();
        for value in graph.outputs.clone() {
            let own = arguments.insert(value).then(|| [value, *handed_over.get(&value).unwrap_or(&value)]);
            nodes.push(Deliver::node(&mut graph, value, own));
        }
        let mut values: Vec<ModelValue> = graph.values.iter().map(|_| ModelValue::Unused).collect();
        graph.inputs.iter().enumerate().for_each(|(index, id)| values[id.0] = ModelValue::Input(index));
        let mut readers = vec![Vec::new(); values.len()];
        for (index, node) in nodes.iter().enumerate() {
            for &id in node.inputs.iter().flatten() {
                readers[id.0].push(index);
                if matches!(values[id.0], ModelValue::Unused) {
                    let constant = load_constant(&graph, id, trace.needed[id.0], &mut weights);
                    values[id.0] = ModelValue::Constant(constant.with_context(|| node.label.clone())?);
                }
            }
            for (slot, id) in node.outputs.iter().enumerate() {
                if let Some(id) = id {
                    values[id.0] = ModelValue::Output { node: index, slot };
                }
            }
        }
        weights.finish()?;
        device.trim()?;

        let input = |&value: &ValueId| ModelInput {
            value,
            dtype: graph[value].dtype,
            declared_shape: graph[value].shape.clone(),
            known: trace.needed[value.0],
        };
        let inputs = graph.inputs.iter().map(input).collect();
        let argument_names = graph.inputs.iter().chain(&graph.outputs).map(|&id| graph[id].name.clone()).collect();
        Ok(Self { nodes, values, readers, inputs, argument_names, weights })
    }

    /// Sets the flags of the nodes that read a value.
    pub fn mark_readers(&self, value: ValueId, flags: &mut [bool]) {
        self.readers[value.0].iter().for_each(|&node| flags[node] = true);
    }

    /// The index of the node that delivers the first output.
    pub fn first_delivery(&self) -> usize {
        self.nodes.len() - (self.argument_names.len() - self.inputs.len())
    }
}

fn own(graph: &Graph<'_>, node: &Node<'_>, op: Box<dyn Op>) -> ModelNode {
    let inputs = node.inputs.iter().enumerate().map(|(slot, id)| id.filter(|_| !op.holds(slot))).collect();
    let (name, label) = (name(graph, node).into(), label(graph, node).into());
    ModelNode { op, name, label, inputs, outputs: node.outputs.clone() }
}

fn load_constant(graph: &Graph<'_>, id: ValueId, needed: bool, weights: &mut WeightStore) -> Result<Tensor> {
    let constant = graph[id].constant.as_ref().with_context(|| format!("nothing produces '{}'", graph[id].name))?;
    let mut tensor = weights.plain(graph, id)?;
    if needed && tensor.known.is_none() {
        tensor.known = Some(known::elements(constant.dtype, &constant.bytes).collect());
    }
    Ok(tensor)
}

/// Yields a graph output as a whole row-major buffer, which binding then puts in the caller's memory.
struct Deliver {
    dtype: DataType,
    /// The values whose buffers hold nothing but this one, unless it is an input or delivers another output.
    own: Option<[ValueId; 2]>,
}

impl Deliver {
    fn node(graph: &mut Graph<'_>, value: ValueId, own: Option<[ValueId; 2]>) -> ModelNode {
        let (name, dtype) = (graph[value].name.clone(), graph[value].dtype);
        ModelNode {
            op: Box::new(Self { dtype, own }),
            name: name.as_str().into(),
            label: format!("output '{name}'").into(),
            inputs: vec![Some(value)],
            outputs: vec![Some(graph.add_intermediate(name, dtype))],
        }
    }
}

impl Op for Deliver {
    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let tensor = planner.input(0)?;
        ensure!(tensor.dtype == self.dtype, "it is declared as {} but computed as {}", self.dtype, tensor.dtype);
        if self.own.iter().flatten().any(|&own| tensor.place == Some(Buffer::Value(own).into()))
            && tensor.is_contiguous()
        {
            planner.set_output(0, tensor.clone());
            return Ok(());
        }
        let copy = planner.output(0, tensor.dtype, &tensor.shape);
        planner.copy_into(tensor, copy.place.expect("outputs are on the device"))
    }
}
