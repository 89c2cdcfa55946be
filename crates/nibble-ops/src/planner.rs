//! The context in which one node is planned.

use anyhow::{Context, Result};
use nibble_graph::{DataType, ValueId};

use crate::{Buffer, Call, Op, Target, Tensor};

/// What one node does for given inputs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodePlan {
    /// By output slot. A tensor may be a view of any buffer.
    pub outputs: Vec<Option<Tensor>>,
    /// The buffers that the node fills, with their sizes in bytes.
    pub buffers: Vec<(Buffer, usize)>,
    pub calls: Vec<Call>,
}

pub struct Planner<'a> {
    pub target: &'a Target,
    node: usize,
    inputs: &'a [Option<&'a Tensor>],
    outputs: &'a [Option<ValueId>],
    plan: NodePlan,
}

impl<'a> Planner<'a> {
    /// `inputs` and `outputs` go by slot. An input is `None` where it is omitted or the operator holds it.
    pub fn new(
        target: &'a Target,
        node: usize,
        inputs: &'a [Option<&'a Tensor>],
        outputs: &'a [Option<ValueId>],
    ) -> Self {
        let plan = NodePlan { outputs: vec![None; outputs.len()], ..NodePlan::default() };
        Self { target, node, inputs, outputs, plan }
    }

    pub fn finish(self) -> NodePlan {
        self.plan
    }

    pub fn optional(&self, slot: usize) -> Option<&'a Tensor> {
        self.inputs.get(slot).copied().flatten()
    }

    pub fn input(&self, slot: usize) -> Result<&'a Tensor> {
        self.optional(slot).with_context(|| format!("input {slot} is missing"))
    }

    pub fn has_output(&self, slot: usize) -> bool {
        matches!(self.outputs.get(slot), Some(Some(_)))
    }

    /// Row-major memory for an output; scratch if the graph omits that output.
    pub fn output(&mut self, slot: usize, dtype: DataType, shape: &[usize]) -> Tensor {
        let Some(&Some(value)) = self.outputs.get(slot) else { return self.scratch(dtype, shape) };
        let tensor = self.allocate(Buffer::Value(value), dtype, shape);
        self.set_output(slot, tensor.clone());
        tensor
    }

    /// Makes a view, or a tensor that the host knows, an output.
    pub fn set_output(&mut self, slot: usize, tensor: Tensor) {
        if self.has_output(slot) {
            self.plan.outputs[slot] = Some(tensor);
        }
    }

    pub fn scratch(&mut self, dtype: DataType, shape: &[usize]) -> Tensor {
        self.allocate(Buffer::Scratch { node: self.node, index: self.plan.buffers.len() }, dtype, shape)
    }

    /// Appends a launch, unless its grid is empty.
    pub fn launch(&mut self, call: Call) {
        if !call.grid.contains(&0) {
            self.plan.calls.push(call);
        }
    }

    /// Plans another operator as a part of this node, and returns its outputs.
    pub(crate) fn nested(
        &mut self,
        op: &dyn Op,
        inputs: &[Option<&Tensor>],
        outputs: &[Option<ValueId>],
    ) -> Result<Vec<Option<Tensor>>> {
        let own = std::mem::replace(&mut self.plan.outputs, vec![None; outputs.len()]);
        let mut inner =
            Planner { target: self.target, node: self.node, inputs, outputs, plan: std::mem::take(&mut self.plan) };
        let result = op.plan(&mut inner);
        self.plan = inner.plan;
        let made = std::mem::replace(&mut self.plan.outputs, own);
        result.map(|()| made)
    }

    /// Forgets all that has been planned.
    pub(crate) fn discard(&mut self) {
        *self = Self::new(self.target, self.node, self.inputs, self.outputs);
    }

    fn allocate(&mut self, buffer: Buffer, dtype: DataType, shape: &[usize]) -> Tensor {
        let tensor = Tensor::new(dtype, shape, buffer.into());
        self.plan.buffers.push((buffer, tensor.bytes()));
        tensor
    }
}
