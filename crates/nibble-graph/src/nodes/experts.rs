//! A mixture of experts: small MLPs, of which a router picks a few for each token.
//!
//! With T the type of `x`, sums in fp32, and every line rounded to T:
//!
//! ```text
//! h = activation(x * gate + bias), times x * up + bias if there is an up     for each chosen expert
//! o = h * down + bias
//! y = the sum of share * o, in the order of the experts' indices, a shared expert last
//! y = y + residual                                                           with a residual; it broadcasts as in Add
//! ```

use super::{Operator, operands};
use crate::{Coding, Graph, Norm, Stored, ValueId};

#[derive(Clone, Debug)]
pub struct Experts {
    pub x: ValueId,
    /// `[tokens, experts]`. The highest win.
    pub scores: ValueId,
    /// Of the same shape, for [`Weighting::Given`].
    pub given_weights: Option<ValueId>,
    pub residual: Option<ValueId>,
    pub y: ValueId,
    pub form: ExpertsForm,
    pub routed: Mlp,
    pub shared: Option<SharedExpert>,
    /// As [`LinearNode::next_norm`](super::LinearNode::next_norm).
    pub next_norm: Option<(Norm, ValueId)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertsForm {
    /// The routed experts, and how many of them a token takes.
    pub count: usize,
    pub winners: usize,
    /// The widths of `x` and of `h`.
    pub hidden: usize,
    pub inner: usize,
    pub weighting: Weighting,
    pub activation: ExpertActivation,
}

/// How the winners' shares come about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weighting {
    SoftmaxOfWinners,
    SoftmaxOfAll,
    /// Phi-3.5-MoE's.
    SparseMixer,
    Given {
        normalized: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExpertActivation {
    Identity,
    Relu,
    Relu2,
    GeluTanh,
    Silu,
    /// `g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + beta)`. `limit` also bounds the gate `g` from above; or,
    /// with `limit_after`, the product of the first two factors.
    Swiglu {
        alpha: f32,
        beta: f32,
        limit: f32,
        limit_after: bool,
    },
}

/// The projections of one expert, or of a stack of them.
#[derive(Clone, Copy, Debug)]
pub struct Mlp {
    pub gate: Projection,
    pub up: Option<Projection>,
    pub down: Projection,
}

/// Output `j` comes from row `first + j * spacing` of the weights, since a file may hold gate and up in one matrix.
#[derive(Clone, Copy, Debug)]
pub struct Projection {
    pub weights: Stored,
    /// `[matrix, row]`, of type T.
    pub bias: Option<ValueId>,
    /// One fp32 factor for each matrix.
    pub global_scales: Option<ValueId>,
    pub first: usize,
    pub spacing: usize,
}

/// An expert that takes every token. It has the routed ones' widths, activation and format.
#[derive(Clone, Copy, Debug)]
pub struct SharedExpert {
    pub mlp: Mlp,
    /// One number for each token, whose sigmoid is the expert's share.
    pub gate: ValueId,
}

impl Mlp {
    pub fn projections(&self) -> impl Iterator<Item = &Projection> {
        [Some(&self.gate), self.up.as_ref(), Some(&self.down)].into_iter().flatten()
    }
}

impl Experts {
    /// Whether tensor cores can take it: 16-bit activations and scales, and widths in whole pairs of tiles.
    pub fn can_pack(&self, graph: &Graph<'_>) -> bool {
        let dtype = graph[self.x].dtype;
        let fits = |Projection { weights, .. }: &Projection| match (weights.coding, weights.scales) {
            (Coding::Integers { .. }, Some(scales)) => graph[scales].dtype == dtype,
            _ => true,
        };
        dtype.is_half()
            && self.form.hidden.is_multiple_of(32)
            && self.form.inner.is_multiple_of(32)
            && self.routed.projections().all(fits)
    }
}

impl Operator for Experts {
    fn op_type(&self) -> &'static str {
        "Experts"
    }

    fn inputs(&self) -> Vec<Option<ValueId>> {
        operands![self.x, self.scores, self.given_weights, self.shared.map(|shared| shared.gate), self.residual]
    }

    fn outputs(&self) -> Vec<Option<ValueId>> {
        operands![self.y, self.next_norm.map(|(_, result)| result)]
    }
}
