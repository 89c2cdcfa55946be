//! A product's entry in the kernel's table: a `ProductRecord` of `kernels/persistent/record.cuh`.

use nibble_device::KernelSpec;

use super::Phase;
use crate::norm::Gain;
use crate::{Arg, Call, Place};

/// In the order of the kernel's `Form`.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    Plain,
    Gated,
    ExpertsUp,
    ExpertsDown,
    Narrow,
    DenseRouter,
}

/// Which blocks take a product's tiles.
#[derive(Clone, Copy)]
pub(crate) struct Dealing {
    pub first_block: usize,
    pub downwards: bool,
    pub blocks: usize,
}

impl Dealing {
    /// To the first `blocks`. The mixers' work starts with the first blocks too, so those get the shorter shares. The
    /// wide product that begins an MLP evens that out again.
    pub fn to_first(blocks: usize, form: Form) -> Self {
        let downwards = !matches!(form, Form::Gated | Form::ExpertsUp);
        Self { first_block: if downwards { blocks - 1 } else { 0 }, downwards, blocks }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ProductRecord {
    pub form: Form,
    pub k: usize,
    pub tiles: usize,
    pub dealing: Dealing,
    /// Of a shared expert, at `weights`. They are not among the `tiles`.
    pub early_tiles: usize,
    /// The experts' front, as each block's tiles and the blocks that have one more. Nor is that among the `tiles`.
    pub front: [usize; 2],
    /// With its row stride in elements, as is the residual. The experts' up projection gets the router's from the run.
    pub x: Option<(Place, usize)>,
    pub gain: Option<Gain>,
    pub weights: Option<Place>,
    pub bias: Option<Place>,
    pub residual: Option<(Place, usize)>,
    pub y: Place,
    pub width: usize,
}

impl ProductRecord {
    /// The fields that say what x is.
    pub const INPUT_FIELDS: [&str; 3] = ["x", "gain", "epsilon"];

    /// The run fills in `then` and `copy`.
    pub fn call(&self) -> Call {
        let Dealing { first_block, downwards, blocks } = self.dealing;
        let [(x, x_stride), (residual, residual_stride)] = [self.x, self.residual].map(Option::unzip);
        Phase::record(KernelSpec::new("", ""))
            .reads_vectors("x", x)
            .reads_vectors("gain", self.gain.map(|gain| gain.place))
            .int("x_stride", x_stride.unwrap_or(0))
            .int("k", self.k)
            .int("first_block", first_block)
            .arg("direction", Arg::I32(if downwards { -1 } else { 1 }))
            .int("blocks", blocks)
            .int("block_tiles", self.tiles / blocks)
            .int("longer_blocks", self.tiles % blocks)
            .float("inverse_k", 1.0 / self.k as f32)
            .float("epsilon", self.gain.map_or(0.0, |gain| gain.epsilon))
            .int("form", self.form as usize)
            .int("then", 0)
            .reads("weights", self.weights)
            .reads("bias", self.bias)
            .reads_vectors("residual", residual)
            .writes_vectors("y", self.y)
            .writes_vectors("copy", None)
            .long("residual_stride", residual_stride.unwrap_or(0) / 2)
            .int("width", self.width)
            .int("early_tiles", self.early_tiles)
            .int("block_front_tiles", self.front[0])
            .int("longer_fronts", self.front[1])
    }
}
