//! The sizes of the packed weight layout, which `kernels/linear/layout.cuh` describes.

use nibble_device::{Address, KernelSpec};
use nibble_graph::{DataType, Linear, WeightFormat};

use crate::{Buffer, Place, c_type};

pub(crate) const TILE_ROWS: usize = 16;
pub(crate) const UNIT_INPUTS: usize = 128;
/// K is cut into this many slices at the finest.
pub(crate) const MOST_SLICES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub dtype: DataType,
    /// 4 or 8; 16 for dense weights.
    pub bits: usize,
    /// Inputs for one stored scale. A longer block repeats its scale in each unit.
    pub block: usize,
    pub zero_points: bool,
}

impl Layout {
    pub fn of(linear: &Linear, dtype: DataType) -> Self {
        let (bits, block) = match linear.format {
            WeightFormat::Quantized { bits, block } => (bits, block.min(UNIT_INPUTS)),
            WeightFormat::Dense { .. } => (16, UNIT_INPUTS),
        };
        Self { dtype, bits, block, zero_points: linear.parts.iter().any(|part| part.zero_points.is_some()) }
    }

    pub fn is_dense(self) -> bool {
        self.bits == 16
    }

    pub fn unit_bytes(self) -> usize {
        let blocks = if self.is_dense() { 0 } else { UNIT_INPUTS / self.block };
        let zero_words = if self.zero_points { (blocks * self.bits).div_ceil(16) } else { 0 };
        TILE_ROWS * UNIT_INPUTS * self.bits / 8 + TILE_ROWS / 2 * (blocks + zero_words) * 4
    }

    /// A kernel on this layout, named as in `int4_gemm`.
    pub fn kernel(self, source: &'static str, name: &str) -> KernelSpec {
        let name = if self.is_dense() { format!("dense_{name}") } else { format!("int{}_{name}", self.bits) };
        KernelSpec::new(source, name)
            .with("ELEMENT", c_type(self.dtype))
            .with("BITS", self.bits)
            .with("BLOCK", self.block)
            .with("ZERO_POINTS", u8::from(self.zero_points))
            .with("UNIT_BYTES", self.unit_bytes())
    }
}

/// A packed matrix on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Packed {
    pub address: Address,
    pub layout: Layout,
    pub k: usize,
    /// Of all parts together.
    pub rows: usize,
}

impl Packed {
    pub fn place(&self) -> Place {
        Buffer::Constant(self.address).into()
    }

    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    pub fn units(&self) -> usize {
        self.k.div_ceil(UNIT_INPUTS)
    }

    pub fn tile_bytes(&self) -> usize {
        self.units() * self.layout.unit_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.tiles() * self.tile_bytes()
    }
}

/// Where each part's rows go: the packed row of its first, and the step to its next. A gate's two parts alternate, so
/// that one lane holds both factors of an output.
pub(crate) fn placements(linear: &Linear) -> impl Iterator<Item = (usize, usize)> {
    linear.parts.iter().scan(0, |first, part| {
        let placement = (*first, if linear.gate.is_some() { 2 } else { 1 });
        *first += if linear.gate.is_some() { 1 } else { part.n };
        Some(placement)
    })
}
