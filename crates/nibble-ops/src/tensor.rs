//! Tensors as a plan sees them: shapes are known, addresses are not.

use std::sync::Arc;

use nibble_device::Address;
use nibble_graph::{DataType, ValueId};
use smallvec::SmallVec;

/// A piece of device memory that gets its address when a plan is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// A graph input or output, which the caller owns, or an intermediate in the arena.
    Value(ValueId),
    /// Arena memory that a node asked for. It lives until the last launch that names it.
    Scratch { node: usize, index: usize },
    /// A weight, or anything else that no launch writes.
    Constant(Address),
    /// The `Fault` record of `kernels/common/fault.cuh`.
    Fault,
    /// [`Buffer::COUNTERS`] 32-bit counters. They are zero between launches: a kernel resets those it uses.
    Counters,
}

impl Buffer {
    pub const COUNTERS: usize = 1 << 16;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub buffer: Buffer,
    /// In bytes.
    pub offset: usize,
}

impl From<Buffer> for Place {
    fn from(buffer: Buffer) -> Self {
        Self { buffer, offset: 0 }
    }
}

/// A number for each axis. A plan makes thousands, so the usual ranks take no allocation.
pub type Dims = SmallVec<[usize; 4]>;

/// At least one of `place` and `known` is set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub dtype: DataType,
    pub shape: Dims,
    /// In elements.
    pub strides: Dims,
    pub place: Option<Place>,
    /// The elements in row-major order, for integer and boolean tensors that the host knows.
    pub known: Option<Arc<[i64]>>,
}

impl Tensor {
    /// A row-major tensor on the device.
    pub fn new(dtype: DataType, shape: &[usize], place: Place) -> Self {
        Self { dtype, shape: shape.into(), strides: row_major(shape), place: Some(place), known: None }
    }

    /// A tensor that only the host holds.
    pub fn known(dtype: DataType, shape: &[usize], elements: impl Into<Arc<[i64]>>) -> Self {
        Self { dtype, shape: shape.into(), strides: row_major(shape), place: None, known: Some(elements.into()) }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.dtype.bytes(self.count())
    }

    pub fn is_contiguous(&self) -> bool {
        let dense = row_major(&self.shape);
        self.count() == 0
            || (0..self.shape.len()).all(|axis| self.shape[axis] == 1 || self.strides[axis] == dense[axis])
    }

    /// The stride between rows, if the tensor is a matrix whose rows are its contiguous last axis.
    pub fn row_stride(&self) -> Option<usize> {
        let (&width, leading) = self.shape.split_last()?;
        if width > 1 && self.strides[leading.len()] != 1 {
            return None;
        }
        let mut axes = leading.iter().zip(&self.strides).rev().filter(|(size, _)| **size != 1);
        let Some((size, &stride)) = axes.next() else { return Some(width) };
        let mut next = size * stride;
        for (size, &outer) in axes {
            if outer != next {
                return None;
            }
            next *= size;
        }
        Some(stride)
    }

    /// Its place and row stride, if it is such a matrix and its rows are whole vectors of 16 bytes.
    pub(crate) fn aligned_rows(&self) -> Option<(Place, usize)> {
        let (place, stride, &width) = (self.place?, self.row_stride()?, self.shape.last()?);
        let sizes = [place.offset, self.dtype.bytes(stride), self.dtype.bytes(width)];
        (sizes.iter().all(|bytes| bytes.is_multiple_of(16)) && stride >= width).then_some((place, stride))
    }
}

pub(crate) fn row_major(shape: &[usize]) -> Dims {
    let mut strides = Dims::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis];
    }
    strides
}
