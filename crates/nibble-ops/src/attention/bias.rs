//! GroupQueryAttention's `attention_bias`.

use anyhow::{Result, ensure};

use super::problem::Problem;
use crate::{Place, Planner, Tensor};

#[derive(Clone, Copy, Default)]
pub(super) struct Bias {
    pub place: Option<Place>,
    /// As a tensor `[batch, heads, tokens, total]`.
    pub strides: [usize; 4],
}

impl Bias {
    pub fn new(planner: &mut Planner<'_>, problem: &Problem) -> Result<Self> {
        let Some(given) = planner.optional(problem.operands.bias) else { return Ok(Self::default()) };
        let shape @ [batch, heads, tokens, total] =
            [problem.batch, problem.settings.heads, problem.tokens, problem.total];
        let fits = |axis: usize| given.shape[axis] == shape[axis] || (axis < 2 && given.shape[axis] == 1);
        ensure!(
            given.shape.len() == 4 && (0..4).all(fits),
            "attention_bias has shape {:?}, but must be [{batch} or 1, {heads} or 1, {tokens}, {total}]",
            given.shape
        );
        // The decode kernel needs contiguous rows, and the prefill kernels read them in aligned pairs.
        let usable = !problem.takes_tensor_cores() || (super::decode::serves(problem) && given.strides[3] == 1);
        let bias = if usable {
            given.clone()
        } else {
            let (place, stride) = planner.rows(given)?;
            let strides = [given.shape[1] * tokens * stride, tokens * stride, stride, 1].into();
            Tensor { place: Some(place), strides, ..given.clone() }
        };
        let strides = bias.broadcast_strides(&shape)?;
        Ok(Self { place: bias.place, strides: std::array::from_fn(|axis| strides[axis]) })
    }
}
