//! Products with constant weights, and whatever is fused around them.
//!
//! With T the type of `x` (fp16 or bf16), and every line rounded to T as the separate nodes would round it:
//!
//! ```text
//! x = rms_norm(x)                     with `norm`
//! p = x * weights, then p + bias      for each part
//! y = concat(parts)                   or, with `gate`, activation(part 0) * part 1
//! y = y + residual                    with a residual; it broadcasts as in Add
//! ```

use super::{Operator, operands};
use crate::{CodeOrder, Coding, Stored, ValueId};

/// A [`Linear`] in its place in the graph.
#[derive(Clone, Debug)]
pub struct LinearNode {
    pub linear: Linear,
    pub x: ValueId,
    pub residual: Option<ValueId>,
    pub y: ValueId,
    /// The result of [`Linear::side`].
    pub side_y: Option<ValueId>,
    /// The result of [`Linear::norm`], if other nodes read it too.
    pub normalized: Option<ValueId>,
    /// Whether `x` comes straight from another such node.
    pub follows_product: bool,
    /// Whether experts take the same input, after any norm.
    pub may_route: bool,
    /// The norm of the next such node, and the value in which this one hands over its result. That is empty in a step
    /// in which this node has no launch that could take the norm on.
    pub next_norm: Option<(Norm, ValueId)>,
    /// What the node before hands over in that way.
    pub handed_over: Option<ValueId>,
}

impl LinearNode {
    pub fn new(linear: Linear, x: ValueId, y: ValueId) -> Self {
        let (residual, side_y, normalized, follows_product, may_route, next_norm, handed_over) = Default::default();
        Self { linear, x, residual, y, side_y, normalized, follows_product, may_route, next_norm, handed_over }
    }

    /// Whether nothing but biases is fused around it.
    pub fn is_plain(&self) -> bool {
        let Linear { norm, gate, side, .. } = &self.linear;
        norm.is_none() && gate.is_none() && side.is_none() && self.residual.is_none()
    }
}

impl Operator for LinearNode {
    fn op_type(&self) -> &'static str {
        "Linear"
    }

    fn inputs(&self) -> Vec<Option<ValueId>> {
        operands![self.x, self.residual, self.handed_over]
    }

    fn outputs(&self) -> Vec<Option<ValueId>> {
        operands![self.y, self.side_y, self.normalized, self.next_norm.map(|(_, result)| result)]
    }
}

/// Rows of a matrix that is held as a [`Linear`]'s is, so that a tied embedding shares the output head's copy.
#[derive(Clone, Debug)]
pub struct Lookup {
    pub table: Linear,
    pub ids: ValueId,
    pub y: ValueId,
}

impl Operator for Lookup {
    fn op_type(&self) -> &'static str {
        "Lookup"
    }

    fn inputs(&self) -> Vec<Option<ValueId>> {
        operands![self.ids]
    }

    fn outputs(&self) -> Vec<Option<ValueId>> {
        operands![self.y]
    }
}

/// Every [`ValueId`] in here names a constant whose type and size have been checked.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    pub k: usize,
    pub format: WeightFormat,
    /// Whether one of the model's own products of `x` had N > 2 K. The order of summation may follow this, so fusion
    /// preserves it.
    pub wide: bool,
    /// Either all parts have zero points or none has. Biases are independent.
    pub parts: Vec<LinearPart>,
    pub norm: Option<Norm>,
    /// Needs exactly two parts of equal width, and no residual.
    pub gate: Option<Activation>,
    /// A narrow dense product of the same `x`, after the norm, with an output of its own. Neither product has a
    /// gate or a residual then.
    pub side: Option<Box<Linear>>,
}

impl Linear {
    pub fn of_one_part(k: usize, format: WeightFormat, part: LinearPart) -> Self {
        Self { k, format, wide: part.n > 2 * k, parts: vec![part], norm: None, gate: None, side: None }
    }

    /// The weights of one of its parts, as a stack of one matrix.
    pub fn stored(&self, part: &LinearPart) -> Stored {
        let (coding, order) = match self.format {
            WeightFormat::Quantized { bits, block } => (Coding::Integers { bits, block: Some(block) }, part.order),
            WeightFormat::Dense { transposed: true } => (Coding::Floats { bits: 16 }, CodeOrder::RowMajor),
            WeightFormat::Dense { transposed: false } => (Coding::Floats { bits: 16 }, CodeOrder::InputMajor),
        };
        let LinearPart { n: rows, weight: codes, scales, zero_points, .. } = *part;
        Stored { codes, scales, zero_points, rows, k: self.k, coding, order }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightFormat {
    /// MatMulNBits's layout, with 4 or 8 bits and a block of 16 to 256.
    Quantized { bits: usize, block: usize },
    /// A matrix of T: `[K, N]`, or `[N, K]` if `transposed`.
    Dense { transposed: bool },
}

#[derive(Clone, Debug, PartialEq)]
pub struct LinearPart {
    pub n: usize,
    pub weight: ValueId,
    /// Of quantised weights: row-major or prepacked. Parts may differ in it.
    pub order: CodeOrder,
    /// Of type T; present for quantised weights.
    pub scales: Option<ValueId>,
    /// Packed uint8.
    pub zero_points: Option<ValueId>,
    /// `[N]`, of type T.
    pub bias: Option<ValueId>,
}

/// An RMS norm over the last axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// `[K]`, of type T.
    pub gain: ValueId,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)` as two nodes, so the sigmoid is rounded to T.
    Silu,
    Gelu,
    GeluTanh,
}
