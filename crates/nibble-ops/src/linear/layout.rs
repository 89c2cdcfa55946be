//! The sizes of the packed weight layout, which `kernels/linear/layout.cuh` describes.

use nibble_device::{Address, KernelSpec, TensorMap};
use nibble_graph::{Coding, DataType, Linear};

use crate::{Buffer, Place, c_type};

pub(crate) const TILE_ROWS: usize = 16;
pub(crate) const UNIT_INPUTS: usize = 128;
/// K is cut into this many slices at the finest.
pub(crate) const MOST_SLICES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub dtype: DataType,
    /// 2, 4 or 8; 16 for dense weights.
    pub bits: usize,
    /// Inputs for one stored scale. A longer block repeats its scale in each unit.
    pub block: usize,
    pub zero_points: bool,
    /// Codes are 4-bit floats, and scales have a byte each.
    pub fp4: bool,
}

impl Layout {
    pub fn new(dtype: DataType, coding: Coding, zero_points: bool) -> Self {
        let block = coding.block().map_or(UNIT_INPUTS, |block| block.min(UNIT_INPUTS));
        Self { dtype, bits: coding.bits(), block, zero_points, fp4: coding.is_fp4() }
    }

    pub fn is_dense(self) -> bool {
        self.bits == 16
    }

    pub fn unit_bytes(self) -> usize {
        let blocks = if self.is_dense() { 0 } else { UNIT_INPUTS / self.block };
        let zero_words = if self.zero_points { (blocks * self.bits).div_ceil(16) } else { 0 };
        let scale_words = if self.fp4 { blocks / 2 } else { blocks };
        TILE_ROWS * UNIT_INPUTS * self.bits / 8 + TILE_ROWS / 2 * (scale_words + zero_words) * 4
    }

    /// A kernel on this layout, named as in `int4_gemm`.
    pub fn kernel(self, source: &'static str, name: &str) -> KernelSpec {
        let name = match self.bits {
            16 => format!("dense_{name}"),
            _ if self.fp4 => format!("fp4_{name}"),
            bits => format!("int{bits}_{name}"),
        };
        self.define(KernelSpec::new(source, name))
    }

    pub fn define(self, kernel: KernelSpec) -> KernelSpec {
        self.define_as(
            kernel.with("ELEMENT", c_type(self.dtype)),
            ["BITS", "BLOCK", "ZERO_POINTS", "FP4", "UNIT_BYTES"],
        )
    }

    /// As the second format of the one-kernel step.
    pub fn define_for_experts(self, kernel: KernelSpec) -> KernelSpec {
        self.define_as(kernel, ["EXPERT_BITS", "EXPERT_BLOCK", "EXPERT_ZERO_POINTS", "EXPERT_FP4", "EXPERT_UNIT_BYTES"])
    }

    fn define_as(self, kernel: KernelSpec, names: [&'static str; 5]) -> KernelSpec {
        let values = [self.bits, self.block, self.zero_points.into(), self.fp4.into(), self.unit_bytes()];
        names.into_iter().zip(values).fold(kernel, |kernel, (name, value)| kernel.with(name, value))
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

    /// One copy brings one of a unit's `stages` from each of `tiles` tiles. A row of a copy is 2 KiB at most, so a larger
    /// unit is two.
    pub fn unit_map(&self, stages: usize, tiles: usize) -> TensorMap {
        let rows = self.layout.unit_bytes().div_ceil(2048);
        let row_bytes = self.layout.unit_bytes() / rows;
        TensorMap {
            swizzled: false,
            dims: [row_bytes / 8, rows * self.units(), self.tiles()].map(|size| size as u64),
            strides: [row_bytes as u64, self.tile_bytes() as u64],
            tile: [row_bytes / 8, rows / stages, tiles].map(|size| size as u32),
        }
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
