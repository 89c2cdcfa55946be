//! Brings tensors into the layouts that kernels want, with a copy only where a view will not do.

use anyhow::{Context, Result, ensure};
use nibble_device::KernelSpec;
use nibble_graph::DataType;

use crate::strided::Walk;
use crate::types::ELEMENTS;
use crate::{Arg, Call, Place, Planner, Tensor, c_type};

/// How many host-known elements one launch carries in its parameters.
const FILL_ELEMENTS: usize = 32;

impl Place {
    /// The place `elements` further on.
    pub(crate) fn advanced(self, dtype: DataType, elements: usize) -> Self {
        Self { offset: self.offset + dtype.bytes(elements), ..self }
    }
}

impl Tensor {
    /// Where the tensor lies on the device.
    pub(crate) fn address(&self) -> Result<Place> {
        self.place.context("a tensor is not on the device")
    }
}

impl Planner<'_> {
    /// The tensor with a place, and with whatever strides it has.
    pub fn on_device(&mut self, tensor: &Tensor) -> Result<Tensor> {
        if tensor.place.is_some() { Ok(tensor.clone()) } else { self.copy_to_scratch(tensor) }
    }

    /// The tensor on the device and row-major.
    pub fn contiguous(&mut self, tensor: &Tensor) -> Result<Tensor> {
        match tensor.place {
            Some(place) if tensor.is_contiguous() => {
                Ok(Tensor { known: tensor.known.clone(), ..Tensor::new(tensor.dtype, &tensor.shape, place) })
            }
            _ => self.copy_to_scratch(tensor),
        }
    }

    /// The place of [`Planner::contiguous`], for an input that may be absent.
    pub(crate) fn contiguous_place<'t>(&mut self, tensor: impl Into<Option<&'t Tensor>>) -> Result<Option<Place>> {
        tensor.into().map(|tensor| self.contiguous(tensor)?.address()).transpose()
    }

    /// Writes the elements in row-major order.
    pub fn copy_into(&mut self, tensor: &Tensor, to: Place) -> Result<()> {
        if tensor.place.is_some() {
            return self.copy_strided(tensor, &Tensor::new(tensor.dtype, &tensor.shape, to));
        }
        let elements = tensor.known.as_deref().context("a tensor is neither on the device nor known to the host")?;
        for (index, piece) in elements.chunks(FILL_ELEMENTS).enumerate() {
            let kernel = KernelSpec::new("elementwise/fill.cu", "fill")
                .with("ELEMENT", c_type(tensor.dtype))
                .with("CAPACITY", FILL_ELEMENTS);
            let call = Call::new(kernel, [1, 1, 1], FILL_ELEMENTS)
                .writes("out", to.advanced(tensor.dtype, index * FILL_ELEMENTS))
                .int("count", piece.len());
            let padded = (0..FILL_ELEMENTS).map(|at| Arg::I64(piece.get(at).copied().unwrap_or(0)));
            self.launch(call.array("elements", padded, Call::arg));
        }
        Ok(())
    }

    /// A float tensor as a matrix over its last axis: its place and its row stride in elements, both multiples of
    /// 16 bytes. Rows whose width is no such multiple are copied and padded with zeros.
    pub fn rows(&mut self, tensor: &Tensor) -> Result<(Place, usize)> {
        let (&width, leading) = tensor.shape.split_last().context("a scalar is given where a matrix is needed")?;
        ensure!(matches!(tensor.dtype.bits(), 16 | 32), "{} is not a 16-bit or 32-bit type", tensor.dtype);
        if let Some(rows) = tensor.aligned_rows() {
            return Ok(rows);
        }
        let stride = width.next_multiple_of(16 / tensor.dtype.bytes(1));
        let padded = self.scratch(tensor.dtype, &[leading, &[stride]].concat());
        let place = padded.address()?;
        let columns = |first: usize, count: usize| Tensor {
            shape: [leading, &[count]].concat().into(),
            place: Some(place.advanced(tensor.dtype, first)),
            ..padded.clone()
        };
        self.copy_strided(tensor, &columns(0, width))?;
        self.launch(Walk::new("Zero", &columns(width, stride - width), &[])?.call());
        Ok((place, stride))
    }

    /// A norm's gain or shift, which broadcasts to `shape`, as a matrix whose columns are the axes from `axis` on. Row r
    /// of the input takes its row r modulo their number; usually there is one.
    pub(crate) fn repeating_rows(&mut self, weight: &Tensor, shape: &[usize], axis: usize) -> Result<Tensor> {
        let wide = weight.broadcast(shape)?;
        let alike = (0..axis).take_while(|&outer| shape[outer] == 1 || wide.strides[outer] == 0).count();
        let distinct = Tensor { shape: shape[alike..].into(), strides: wide.strides[alike..].into(), ..wide };
        self.reshape(&distinct, &[shape[alike..axis].iter().product(), shape[axis..].iter().product()])
    }

    /// Copies between two views of one shape and type.
    pub(crate) fn copy_strided(&mut self, from: &Tensor, to: &Tensor) -> Result<()> {
        ensure!(ELEMENTS.contains(&from.dtype), "tensors of {} cannot be copied", from.dtype);
        let from = self.on_device(from)?;
        self.launch(Walk::new("Copy", to, &[from])?.call());
        Ok(())
    }

    fn copy_to_scratch(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let copy = self.scratch(tensor.dtype, &tensor.shape);
        self.copy_into(tensor, copy.address()?)?;
        Ok(Tensor { known: tensor.known.clone(), ..copy })
    }
}
