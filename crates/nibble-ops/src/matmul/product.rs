//! A product of two strided operands, and the parameters that all of its kernels take.

use anyhow::Result;
use nibble_device::KernelSpec;

use crate::strided::{Axes, blocks};
use crate::{Call, Place, Tensor};

/// A batch of matrices, each `size` rows of A or columns of B by K. Strides are in elements.
#[derive(Clone, Debug)]
pub(super) struct Operand {
    pub place: Place,
    pub size: usize,
    pub stride: usize,
    pub k_stride: usize,
    pub batch_strides: Vec<usize>,
}

/// `y = alpha * a * b + beta * c`, where `y` is row-major and `c` is one matrix.
pub(super) struct Product {
    pub a: Operand,
    pub b: Operand,
    pub k: usize,
    pub batch: Vec<usize>,
    pub c: Option<Tensor>,
    pub y: Place,
    pub alpha: f32,
    pub beta: f32,
}

/// The one stride with which axes can be walked as a single axis, if there is one. It is 0 for a single element.
pub(super) fn single_stride(shape: &[usize], strides: &[usize]) -> Option<usize> {
    let axes: Vec<_> = shape.iter().zip(strides).filter(|(size, _)| **size != 1).collect();
    let continuous = axes.windows(2).all(|pair| *pair[0].1 == pair[1].0 * pair[1].1);
    continuous.then(|| axes.last().map_or(0, |axis| *axis.1))
}

impl Operand {
    pub fn k_inner(&self) -> bool {
        self.k_stride == 1
    }
}

impl Product {
    /// Batches that share B become more rows of A, so that they share its tiles too.
    pub fn fold_batch(&mut self) {
        let shape = [&self.batch[..], &[self.a.size]].concat();
        let strides = [&self.a.batch_strides[..], &[self.a.stride]].concat();
        let shared_b = single_stride(&self.batch, &self.b.batch_strides) == Some(0);
        if let Some(stride) = single_stride(&shape, &strides).filter(|_| shared_b && self.batches() > 1) {
            (self.a.size, self.a.stride) = (shape.iter().product(), stride);
            (self.batch, self.a.batch_strides, self.b.batch_strides) = Default::default();
        }
    }

    pub fn batches(&self) -> usize {
        self.batch.iter().product()
    }

    pub fn tiles(&self, rows: usize, columns: usize) -> Result<usize> {
        blocks(self.a.size.div_ceil(rows) * self.b.size.div_ceil(columns) * self.batches(), 1)
    }

    pub fn kernel(&self, source: &'static str, name: &str) -> KernelSpec {
        KernelSpec::new(source, name).with("FACTORS", u8::from(self.alpha != 1.0 || self.c.is_some()))
    }

    pub fn tiled_kernel(&self, source: &'static str, name: &str, rows: usize) -> KernelSpec {
        self.kernel(source, name)
            .with("ROWS", rows)
            .with("A_K_INNER", self.a.k_inner())
            .with("B_K_INNER", self.b.k_inner())
    }

    /// Appends a `Result` of `kernels/dense/result.cuh`.
    pub fn append_result(&self, call: Call, tiles: usize) -> Call {
        let (c, c_strides) = self.c.as_ref().map_or((None, &[0; 2][..]), |c| (c.place, &c.strides));
        call.nested("out", |call| {
            call.writes("data", self.y)
                .reads("c", c)
                .long("c_row_stride", c_strides[0])
                .long("c_column_stride", c_strides[1])
                .int("rows", self.a.size)
                .int("columns", self.b.size)
                .int("tiles", tiles)
                .float("alpha", self.alpha)
                .float("beta", self.beta)
        })
    }

    /// Appends the `Operands` of `kernels/dense/strided.cuh`.
    pub fn append_operands(&self, call: Call) -> Result<Call> {
        let append = |call: Call, (name, of): (_, &Operand)| {
            call.nested(name, |call| {
                call.reads("data", of.place)
                    .long("size", of.size)
                    .long("stride", of.stride)
                    .long("k_stride", of.k_stride)
            })
        };
        let batches = Axes::merged(&self.batch, &[&*self.a.batch_strides, &self.b.batch_strides])?;
        Ok(call.nested("operands", |call| {
            let call = [("a", &self.a), ("b", &self.b)].into_iter().fold(call, append);
            batches.append_to("batches", call.long("k", self.k))
        }))
    }
}
