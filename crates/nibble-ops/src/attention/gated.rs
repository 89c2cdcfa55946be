//! The gated attention of hybrids, whose norms, rotations and output gate are inside the node.

use anyhow::{Result, ensure};
use nibble_graph::ValueId;
use nibble_graph::nodes::AttentionSettings;

use super::problem::Problem;
use crate::strided::Walk;
use crate::{Planner, Tensor};

/// The positions as the model gave them, if they suit a step of this batch and these tokens.
pub(super) fn positions(
    planner: &Planner<'_>,
    checked: Option<ValueId>,
    [batch, tokens]: [usize; 2],
) -> Result<Tensor> {
    let given = planner.input(checked)?.permuted(&[2, 0, 1]);
    ensure!(given.shape[..] == [3, batch, tokens], "position_ids are {:?}, not [3, {batch}, {tokens}]", given.shape);
    Ok(given)
}

/// Applies the gates to the output, in place.
pub(super) fn apply_gates(planner: &mut Planner<'_>, problem: &Problem) -> Result<()> {
    let (AttentionSettings { dtype, heads, .. }, size) = (problem.settings, problem.head_size);
    let y = Tensor::new(dtype, &[problem.batch * problem.tokens, heads, size], problem.y);
    let (queries, stride) = problem.projections[0];
    let gates =
        Tensor { place: Some(queries.advanced(dtype, size)), strides: [stride, 2 * size, 1][..].into(), ..y.clone() };
    planner.launch(Walk::new("OutputGate", &y, &[y.clone(), gates])?.call());
    Ok(())
}
