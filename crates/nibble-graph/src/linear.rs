//! The internal `Linear` node: a product with constant weights, and whatever is fused around it.
//!
//! Its inputs are `[x, residual?]`, its outputs are `[y, side?]`, and its attribute `linear` holds a [`Linear`]. With T the
//! type of `x` (fp16 or bf16), and every line rounded to T as the separate nodes would round it:
//!
//! ```text
//! x = rms_norm(x)                     with `norm`
//! p = x * weights, then p + bias      for each part
//! y = concat(parts)                   or, with `gate`, activation(part 0) * part 1
//! y = y + residual                    with a residual; it broadcasts as in Add
//! ```

use crate::ValueId;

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
    /// A narrow dense product of the same `x`, after the norm, which gives the second output. Neither product has a
    /// gate or a residual then.
    pub side: Option<Box<Linear>>,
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
