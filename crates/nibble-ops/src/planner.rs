//! The context in which one node is planned.

use std::cell::Cell;
use std::fmt::Debug;

use anyhow::{Context, Result};
use nibble_graph::{DataType, Node, ValueId};

use crate::{Buffer, Call, Op, Phase, Place, Target, Tensor};

/// What one node does for given inputs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodePlan {
    /// By output slot. A tensor may be a view of any buffer.
    pub outputs: Vec<Option<Tensor>>,
    /// The buffers that the node fills, with their sizes in bytes.
    pub buffers: Vec<(Buffer, usize)>,
    pub calls: Vec<Call>,
    /// From [`Planner::allow_in_place`].
    pub in_place: Vec<(Place, Place)>,
    /// From [`Planner::offer`].
    pub phase: Option<Box<Phase>>,
}

/// Names an input or an output: a model's operator does so by its slot, and a typed node by its value.
pub trait Operand: Copy + Debug {
    fn slot(self, values: &Slots<'_>) -> Option<usize>;
}

/// The values in a node's input slots, or in its output slots.
#[derive(Default)]
pub struct Slots<'a> {
    values: &'a [Option<ValueId>],
    /// Searches go on from the last find, so a node with an operand for each layer is planned in linear time.
    last: Cell<usize>,
}

impl<'a> From<&'a [Option<ValueId>]> for Slots<'a> {
    fn from(values: &'a [Option<ValueId>]) -> Self {
        Self { values, last: Cell::new(0) }
    }
}

impl Operand for usize {
    fn slot(self, _: &Slots<'_>) -> Option<usize> {
        Some(self)
    }
}

impl Operand for ValueId {
    fn slot(self, Slots { values, last }: &Slots<'_>) -> Option<usize> {
        let mut slots = (last.get()..values.len()).chain(0..last.get());
        slots.find(|&slot| values[slot] == Some(self)).inspect(|&slot| last.set(slot))
    }
}

impl Operand for Option<ValueId> {
    fn slot(self, values: &Slots<'_>) -> Option<usize> {
        self?.slot(values)
    }
}

pub struct Planner<'a> {
    pub target: &'a Target,
    node: usize,
    inputs: &'a [Option<&'a Tensor>],
    input_slots: Slots<'a>,
    output_slots: Slots<'a>,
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
        Self { target, node, inputs, input_slots: Slots::default(), output_slots: outputs.into(), plan }
    }

    /// Tells which value each input is, as a typed node needs.
    pub fn reading(self, values: &'a [Option<ValueId>]) -> Self {
        Self { input_slots: values.into(), ..self }
    }

    pub fn finish(self) -> NodePlan {
        self.plan
    }

    pub fn optional(&self, input: impl Operand) -> Option<&'a Tensor> {
        *self.inputs.get(input.slot(&self.input_slots)?)?
    }

    pub fn input(&self, input: impl Operand) -> Result<&'a Tensor> {
        self.optional(input).with_context(|| format!("input {input:?} is missing"))
    }

    pub fn has_output(&self, output: impl Operand) -> bool {
        self.find_output(output).is_some()
    }

    /// Row-major memory for an output; scratch if the graph omits that output.
    pub fn output(&mut self, output: impl Operand, dtype: DataType, shape: &[usize]) -> Tensor {
        let Some((slot, value)) = self.find_output(output) else { return self.scratch(dtype, shape) };
        let tensor = self.allocate(Buffer::Value(value), dtype, shape);
        self.plan.outputs[slot] = Some(tensor.clone());
        tensor
    }

    /// Makes a view, or a tensor that the host knows, an output.
    pub fn set_output(&mut self, output: impl Operand, tensor: Tensor) {
        if let Some((slot, _)) = self.find_output(output) {
            self.plan.outputs[slot] = Some(tensor);
        }
    }

    pub fn scratch(&mut self, dtype: DataType, shape: &[usize]) -> Tensor {
        self.allocate(Buffer::Scratch { node: self.node, index: self.plan.buffers.len() }, dtype, shape)
    }

    /// Appends a launch, unless its grid is empty.
    pub fn launch(&mut self, call: Call) {
        self.plan.in_place.extend(call.unless_same);
        if !call.grid.contains(&0) {
            self.plan.calls.push(call);
            self.plan.phase = None;
        }
    }

    /// The launches so far.
    pub(crate) fn launched(&self) -> usize {
        self.plan.calls.len()
    }

    /// The buffers so far, with their bytes.
    pub(crate) fn buffers(&self) -> &[(Buffer, usize)] {
        &self.plan.buffers
    }

    /// Offers a phase for the last launches, if the target has a use for one. Another launch withdraws it.
    pub(crate) fn offer(&mut self, phase: impl FnOnce(&mut Self) -> Option<Phase>) {
        self.plan.phase = self.target.persistent.then(|| phase(self)).flatten().map(Box::new);
    }

    /// Says that the node is right even if the caller puts this input and this output at one address. Without that,
    /// an output over an input that is still to be read is refused.
    pub fn allow_in_place(&mut self, input: Option<Place>, output: Option<Place>) {
        let pair = input.zip(output).filter(|(input, _)| !matches!(input.buffer, Buffer::Constant(_)));
        self.plan.in_place.extend(pair);
    }

    /// Plans another node as a part of this one, and returns its outputs.
    pub(crate) fn nested(
        &mut self,
        op: &dyn Op,
        node: &Node<'_>,
        inputs: &[Option<&Tensor>],
    ) -> Result<Vec<Option<Tensor>>> {
        let own = std::mem::replace(&mut self.plan.outputs, vec![None; node.outputs.len()]);
        let mut inner = Planner::new(self.target, self.node, inputs, &node.outputs).reading(&node.inputs);
        inner.plan = std::mem::take(&mut self.plan);
        let result = op.plan(&mut inner);
        self.plan = inner.plan;
        let made = std::mem::replace(&mut self.plan.outputs, own);
        result.map(|()| made)
    }

    /// Forgets all that has been planned.
    pub(crate) fn discard(&mut self) {
        *self =
            Self::new(self.target, self.node, self.inputs, self.output_slots.values).reading(self.input_slots.values);
    }

    fn find_output(&self, output: impl Operand) -> Option<(usize, ValueId)> {
        let slot = output.slot(&self.output_slots)?;
        Some((slot, (*self.output_slots.values.get(slot)?)?))
    }

    fn allocate(&mut self, buffer: Buffer, dtype: DataType, shape: &[usize]) -> Tensor {
        let tensor = Tensor::new(dtype, shape, buffer.into());
        self.plan.buffers.push((buffer, tensor.bytes()));
        tensor
    }
}
