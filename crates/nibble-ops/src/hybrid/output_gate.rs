//! The internal `OutputGate` node: `x * Sigmoid(Reshape(gate, shape))` in one launch, with no copy of the gate.

use anyhow::Result;
use nibble_graph::schema::reshaped;
use nibble_graph::{Graph, Node};

use crate::strided::{Walk, broadcast_shape};
use crate::{Op, Planner};

struct OutputGate;

pub(crate) fn parse(_graph: &Graph<'_>, _node: &Node<'_>) -> Result<Box<dyn Op>> {
    Ok(Box::new(OutputGate))
}

impl Op for OutputGate {
    fn needs_known(&self) -> &[usize] {
        &[2]
    }

    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let (x, gate) = (planner.input(0)?, planner.input(1)?);
        let gate_shape = reshaped(&gate.shape, planner.known(2)?, false)?;
        let output = planner.output(0, x.dtype, &broadcast_shape(&[&x.shape, &gate_shape])?);
        // The gate's heads lie apart, so the others take its shape unless they broadcast.
        let (output, inputs) = if x.shape == gate_shape {
            (planner.reshape(&output, &gate.shape)?, [planner.reshape(x, &gate.shape)?, gate.clone()])
        } else {
            (output, [x.clone(), planner.reshape(gate, &gate_shape)?])
        };
        planner.launch(Walk::new("OutputGate", &output, &inputs)?.call());
        Ok(())
    }
}
