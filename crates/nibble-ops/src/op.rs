//! What every operator provides.

use anyhow::Result;
use nibble_graph::Graph;

use crate::{Planner, WeightStore};

/// A validated node.
pub trait Op: Send + Sync {
    /// Hands constants to the store in the layout that the kernels want. Called once, before any plan.
    fn load(&mut self, _graph: &Graph<'_>, _store: &mut WeightStore) -> Result<()> {
        Ok(())
    }

    /// Whether [`Op::load`] took the constant in this input slot, so that it needs no plain copy on the device.
    fn holds(&self, _slot: usize) -> bool {
        false
    }

    /// Input slots whose elements the host must know in order to plan.
    fn needs_known(&self) -> &[usize] {
        &[]
    }

    /// The input slots that must be known for the host to know the outputs, or `None` if it never does.
    fn known_from(&self) -> Option<Vec<usize>> {
        None
    }

    /// Works out the outputs and launches. A pure function of the inputs and the target.
    fn plan(&self, planner: &mut Planner<'_>) -> Result<()>;
}
