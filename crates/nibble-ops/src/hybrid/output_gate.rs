//! The typed node `OutputGate`.

use anyhow::Result;
use nibble_graph::Node;
use nibble_graph::nodes::OutputGate;
use nibble_graph::schema::reshaped;

use crate::strided::{Walk, broadcast_shape};
use crate::{Op, Planner};

struct OutputGateOp {
    node: OutputGate,
    needs_known: Vec<usize>,
}

pub(crate) fn parse(node: &Node<'_>, gate: &OutputGate) -> Box<dyn Op> {
    Box::new(OutputGateOp { node: *gate, needs_known: node.input_slots([gate.shape]) })
}

impl Op for OutputGateOp {
    fn needs_known(&self) -> &[usize] {
        &self.needs_known
    }

    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let (x, gate) = (planner.input(self.node.x)?, planner.input(self.node.gate)?);
        let gate_shape = reshaped(&gate.shape, planner.known(self.node.shape)?, false)?;
        let output = planner.output(self.node.y, x.dtype, &broadcast_shape(&[&x.shape, &gate_shape])?);
        // The gate's heads lie apart, so the others take its shape unless they broadcast.
        let (output, inputs) = if x.shape[..] == gate_shape {
            (planner.reshape(&output, &gate.shape)?, [planner.reshape(x, &gate.shape)?, gate.clone()])
        } else {
            (output, [x.clone(), planner.reshape(gate, &gate_shape)?])
        };
        planner.launch(Walk::new("OutputGate", &output, &inputs)?.call());
        Ok(())
    }
}
