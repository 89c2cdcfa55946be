//! Broadcasting, and launches of the one elementwise kernel.

use std::ops::Deref;

use anyhow::{Result, bail, ensure};
use nibble_device::KernelSpec;
use nibble_graph::schema::element_count;

use crate::{Call, Dims, Tensor, c_type};

/// The axes that a kernel usually has room for, after neighbours that continue each other have been merged.
const USUAL_AXES: usize = 6;
/// Those of its other variant. Merged axes are longer than 1, so no tensor of up to 2^48 elements has more.
const MOST_AXES: usize = 48;
/// Neighbouring elements of the innermost axis that one thread takes.
const CHUNK: usize = 8;
const THREADS: usize = 128;

/// The shape to which all of `shapes` broadcast.
pub(crate) fn broadcast_shape(shapes: &[&[usize]]) -> Result<Vec<usize>> {
    let mut result = vec![1; shapes.iter().map(|shape| shape.len()).max().unwrap_or(0)];
    for shape in shapes {
        for (common, &size) in result.iter_mut().rev().zip(shape.iter().rev()) {
            if *common == 1 {
                *common = size;
            } else if size != 1 && size != *common {
                bail!("shapes {shapes:?} do not broadcast");
            }
        }
    }
    ensure!(element_count(&result).is_some(), "shape {result:?} is too large");
    Ok(result)
}

impl Tensor {
    /// The view that repeats this tensor up to `shape`, with strides of 0.
    pub(crate) fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        let fits = broadcast_shape(&[&self.shape, shape])? == shape;
        ensure!(fits, "shape {:?} does not broadcast to {shape:?}", self.shape);
        Ok(self.view(shape, |strides| {
            let own = self.shape.iter().zip(strides).map(|(&size, &stride)| if size == 1 { 0 } else { stride });
            (std::iter::repeat_n(0, shape.len() - self.shape.len()).chain(own).collect(), 0)
        }))
    }

    /// The strides with which the tensor is read on the device as one of `shape`.
    pub(crate) fn broadcast_strides(&self, shape: &[usize]) -> Result<Dims> {
        Ok(Self { known: None, ..self.clone() }.broadcast(shape)?.strides)
    }
}

/// The number of blocks that cover `items`, refused where a grid cannot hold it.
pub(crate) fn blocks(items: usize, per_block: usize) -> Result<usize> {
    let blocks = items.div_ceil(per_block);
    ensure!(i32::try_from(blocks).is_ok(), "the tensor is too large: it needs {blocks} blocks, and the limit is 2^31");
    Ok(blocks)
}

/// Sizes and several operands' strides, innermost axis first, with as few axes as possible and at least one.
#[derive(Debug, PartialEq)]
pub(crate) struct Axes {
    sizes: Vec<usize>,
    strides: Vec<Vec<usize>>,
}

impl Axes {
    pub fn merged(shape: &[usize], operands: &[impl Deref<Target = [usize]>]) -> Result<Self> {
        let mut axes = Self { sizes: Vec::new(), strides: vec![Vec::new(); operands.len()] };
        for axis in (0..shape.len()).rev().filter(|&axis| shape[axis] != 1) {
            let continues = |inner: usize| {
                operands
                    .iter()
                    .zip(&axes.strides)
                    .all(|(own, kept)| own[axis] == kept[inner].wrapping_mul(axes.sizes[inner]))
            };
            match axes.sizes.len().checked_sub(1) {
                Some(inner) if continues(inner) => axes.sizes[inner] *= shape[axis],
                _ => {
                    axes.sizes.push(shape[axis]);
                    axes.strides.iter_mut().zip(operands).for_each(|(kept, own)| kept.push(own[axis]));
                }
            }
        }
        if axes.sizes.is_empty() {
            axes.sizes.push(1);
            axes.strides.iter_mut().for_each(|kept| kept.push(0));
        }
        ensure!(axes.sizes.len() <= MOST_AXES, "shape {shape:?} has more than {MOST_AXES} axes that cannot be merged");
        Ok(axes)
    }

    /// Appends an `Axes` of `kernels/common/axes.cuh`.
    pub fn append_to(&self, name: &'static str, mut call: Call) -> Call {
        fn padded(list: &[usize], room: usize) -> impl Iterator<Item = usize> {
            list.iter().copied().chain(std::iter::repeat(0)).take(room)
        }
        let mut room = USUAL_AXES;
        if self.sizes.len() > room {
            room = MOST_AXES;
            call.kernel = call.kernel.with("AXES", room);
        }
        call.nested(name, |call| {
            let call = call.long("count", self.sizes.len()).array("sizes", padded(&self.sizes, room), Call::long);
            call.array("strides", self.strides.iter().flat_map(|list| padded(list, room)), Call::long)
        })
    }
}

/// One launch that applies a formula of `kernels/elementwise/formulas.cuh` to inputs broadcast to the output's shape.
pub(crate) struct Walk(Call);

impl Walk {
    pub fn new(formula: &str, output: &Tensor, inputs: &[Tensor]) -> Result<Self> {
        let operands = || std::iter::once(output).chain(inputs);
        let strides = operands().map(|tensor| tensor.broadcast_strides(&output.shape)).collect::<Result<Vec<_>>>()?;
        let mut axes = Axes::merged(&output.shape, &strides)?;
        let width = axes.sizes[0];
        axes.sizes[0] = width.div_ceil(CHUNK);
        let chunks = axes.sizes.iter().product();

        let mut kernel = KernelSpec::new("elementwise/elementwise.cu", snake_case(formula))
            .with("FORMULA", formula)
            .with("INPUTS", inputs.len());
        for (parameter, tensor) in ["OUT", "IN0", "IN1", "IN2"].into_iter().zip(operands()) {
            kernel = kernel.with(parameter, c_type(tensor.dtype));
        }
        let mut call = Call::new(kernel, [blocks(chunks, THREADS)?, 1, 1], THREADS)
            .traffic(operands().map(Tensor::bytes).sum())
            .writes("out", output.address()?);
        for (name, input) in ["in0", "in1", "in2"].into_iter().zip(inputs) {
            call = call.reads(name, input.address()?);
        }
        Ok(Self(axes.append_to("axes", call.long("chunks", chunks).long("width", width))))
    }

    pub fn call(self) -> Call {
        self.call_with(0.0, None)
    }

    /// `alpha` is the formula's parameter, and `check` the message of one that can fail.
    pub fn call_with(self, alpha: f32, check: Option<&'static str>) -> Call {
        let mut call =
            self.0.nested("formulas", |call| call.array("checker", check, Call::check).float("alpha", alpha));
        call.kernel = call.kernel.with("CHECKED", u8::from(check.is_some()));
        call
    }
}

pub(crate) fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for letter in name.chars() {
        if letter.is_ascii_uppercase() && !snake.is_empty() {
            snake.push('_');
        }
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_broadcast_from_the_right() {
        assert_eq!(broadcast_shape(&[&[2, 1, 3], &[4, 1], &[]]).unwrap(), [2, 4, 3]);
        assert_eq!(broadcast_shape(&[&[1, 3], &[0, 1]]).unwrap(), [0, 3]);
        assert!(broadcast_shape(&[&[2], &[3]]).is_err());
    }

    #[test]
    fn axes_merge_only_where_every_operand_continues() {
        let dense = vec![24, 8, 1];
        let merged = |other: Vec<usize>| Axes::merged(&[2, 3, 8], &[dense.clone(), other]).unwrap();
        assert_eq!(merged(dense.clone()), Axes { sizes: vec![48], strides: vec![vec![1], vec![1]] });
        assert_eq!(merged(vec![0, 0, 1]), Axes { sizes: vec![8, 6], strides: vec![vec![1, 8], vec![1, 0]] });
        assert_eq!(merged(vec![8, 0, 1]).sizes, [8, 3, 2]);
    }
}
