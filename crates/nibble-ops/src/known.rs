//! Integer tensors that the host knows, and so computes while planning.

use anyhow::{Context, Result};
use nibble_graph::{Attributes, DataType, Node};

use crate::planner::Operand;
use crate::tensor::row_major;
use crate::types::is_integral;
use crate::{Dims, Planner, Tensor};

/// A known result up to this size stays on the host until a kernel reads it. A larger one is computed on both sides.
const HOST_ONLY_ELEMENTS: usize = 256;
/// The host computes no larger result.
const MAX_KNOWN_ELEMENTS: usize = 1 << 24;

/// The slots for [`crate::Op::known_from`] of a node whose result of type `dtype` follows from all its inputs.
pub(crate) fn known_from_all(node: &Node<'_>, dtype: DataType) -> Option<Vec<usize>> {
    is_integral(dtype).then(|| used_slots(node, 0))
}

/// The input slots, from `first` on, that the node does not omit.
pub(crate) fn used_slots(node: &Node<'_>, first: usize) -> Vec<usize> {
    (first..node.inputs.len()).filter(|&slot| node.input(slot).is_some()).collect()
}

/// The elements at `offset` under `strides`, in the row-major order of `shape`. Strides may wrap around to step back.
fn pick(elements: &[i64], shape: &[usize], strides: &[usize], offset: usize) -> Vec<i64> {
    let locate = |mut position: usize| {
        shape.iter().zip(strides).rev().fold(offset, |at, (&size, &stride)| {
            let index = position % size;
            position /= size;
            at.wrapping_add(index.wrapping_mul(stride))
        })
    };
    (0..shape.iter().product()).map(|position| elements[locate(position)]).collect()
}

impl Tensor {
    /// A view of another shape. `map` turns strides for this tensor's shape into the view's strides and offset.
    pub(crate) fn view(&self, shape: &[usize], map: impl Fn(&[usize]) -> (Dims, usize)) -> Self {
        let count: usize = shape.iter().product();
        let known = self.known.as_ref().filter(|_| self.place.is_none() || count <= MAX_KNOWN_ELEMENTS).map(|known| {
            let (strides, offset) = map(&row_major(&self.shape));
            pick(known, shape, &strides, offset).into()
        });
        let (strides, offset) =
            if self.place.is_some() && count > 0 { map(&self.strides) } else { (row_major(shape), 0) };
        let place = self.place.map(|place| place.advanced(self.dtype, offset));
        Self { dtype: self.dtype, shape: shape.into(), strides, place, known }
    }

    /// The view whose axis `i` is this tensor's axis `order[i]`.
    pub(crate) fn permuted(&self, order: &[usize]) -> Self {
        let permute = |list: &[usize]| order.iter().map(|&axis| list[axis]).collect::<Dims>();
        self.view(&permute(&self.shape), |strides| (permute(strides), 0))
    }

    /// The view of `length` indices from `start` along an axis.
    pub(crate) fn narrowed(&self, axis: usize, start: usize, length: usize) -> Self {
        let mut shape = self.shape.clone();
        shape[axis] = length;
        self.view(&shape, |strides| (strides.into(), start * strides[axis]))
    }
}

impl<'a> Planner<'a> {
    /// The elements of an input that [`crate::Op::needs_known`] lists, unless the node omits it.
    pub(crate) fn optional_known(&self, input: impl Operand) -> Result<Option<&'a [i64]>> {
        self.optional(input).map(|_| self.known(input)).transpose()
    }

    pub(crate) fn known(&self, input: impl Operand) -> Result<&'a [i64]> {
        self.input(input)?.known.as_deref().with_context(|| format!("the host does not know input {input:?}"))
    }

    /// Makes output 0. `on_host` gives its elements if the inputs are known, and `on_device` launches what fills it.
    pub(crate) fn produce(
        &mut self,
        dtype: DataType,
        shape: &[usize],
        on_host: impl FnOnce() -> Option<Result<Vec<i64>>>,
        on_device: impl FnOnce(&mut Self, &Tensor) -> Result<()>,
    ) -> Result<()> {
        let count: usize = shape.iter().product();
        let known = (is_integral(dtype) && count <= MAX_KNOWN_ELEMENTS).then(on_host).flatten().transpose()?;
        let result = match known {
            Some(known) if count <= HOST_ONLY_ELEMENTS => Tensor::known(dtype, shape, known),
            _ => {
                let output = self.output(0, dtype, shape);
                on_device(self, &output)?;
                Tensor { known: known.map(Into::into), ..output }
            }
        };
        self.set_output(0, result);
        Ok(())
    }

    /// The tensor as a view that repeats it up to `shape`.
    pub(crate) fn expanded(&mut self, tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let large = shape.iter().product::<usize>() > HOST_ONLY_ELEMENTS;
        if large { self.on_device(tensor)?.broadcast(shape) } else { tensor.broadcast(shape) }
    }
}

/// Integers that older opsets give as an attribute and newer ones as input 1.
pub(crate) struct IntegerList {
    attribute: Option<Vec<i64>>,
    /// For [`crate::Op::needs_known`].
    pub slots: Vec<usize>,
}

impl IntegerList {
    pub fn read(node: &Node<'_>, attributes: &Attributes<'_, '_>, name: &str) -> Result<Self> {
        Ok(Self { attribute: attributes.ints(name)?.map(<[i64]>::to_vec), slots: used_slots(node, 1) })
    }

    pub fn get<'s>(&'s self, planner: &Planner<'s>) -> Result<Option<&'s [i64]>> {
        Ok(planner.optional_known(1)?.or(self.attribute.as_deref()))
    }
}
