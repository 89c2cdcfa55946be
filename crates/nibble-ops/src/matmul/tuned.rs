//! MatMul and Gemm as calls of cuBLASLt, for `gemm=tuned`.

use anyhow::Result;
use nibble_device::blas::{ALIGNMENT, Element, Matmul, Strides, WORKSPACE_BYTES};
use nibble_graph::DataType;

use crate::{Call, Place, Planner, Tensor};

/// `y = alpha * a * b + beta * c`. No size is 0.
pub(crate) struct Product<'a> {
    pub batch: &'a [usize],
    /// `[.., tokens, k]` and `[.., n, k]`, with any strides, and with leading axes that broadcast to `batch`.
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    /// Broadcast to the shape of `y`.
    pub c: Option<&'a Tensor>,
    pub y: &'a Tensor,
    pub alpha: f32,
    pub beta: f32,
}

impl Product<'_> {
    pub fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let Self { batch, a, b, c, y, alpha, beta } = *self;
        let ([m, k], [n, _]) = (sides(&a.shape), sides(&b.shape));
        let count: usize = batch.iter().product();
        // With one B for the whole batch, the batch is just more tokens.
        let (a, batch, tokens) = match b.count() == n * k && count > 1 {
            true => (planner.reshape(a, &[count * m, k])?, &[][..], count * m),
            false => (a.clone(), batch, m),
        };
        let b = if batch.is_empty() { matrix(b) } else { b.clone() };
        let ((x_at, x), (w_at, w)) = (operand(planner, &a, batch)?, operand(planner, &b, batch)?);
        if let Some(c) = c {
            planner.copy_into(c, y.address()?)?;
        }
        let matmul = Matmul {
            element: match y.dtype {
                DataType::F16 => Element::Float16,
                DataType::BF16 => Element::Bfloat16,
                _ => Element::Float32,
            },
            batch: batch.iter().product::<usize>() as i64,
            tokens: tokens as i64,
            n: n as i64,
            k: k as i64,
            x,
            w,
            factors: [alpha, c.map_or(0.0, |_| beta)].map(f32::to_bits),
        };
        let workspace = planner.scratch(DataType::U8, &[WORKSPACE_BYTES]);
        let call = Call::library(matmul).traffic(a.bytes() + b.bytes() + y.bytes());
        planner.launch(
            call.reads_vectors("x", x_at)
                .reads_vectors("w", w_at)
                .writes_vectors("y", y.place)
                .writes("workspace", workspace.place),
        );
        Ok(())
    }
}

/// The last two of a tensor's sizes or strides.
fn sides(axes: &[usize]) -> [usize; 2] {
    *axes.last_chunk().expect("operands are matrices")
}

/// Drops leading axes of size 1.
fn matrix(tensor: &Tensor) -> Tensor {
    Tensor { shape: sides(&tensor.shape)[..].into(), strides: sides(&tensor.strides)[..].into(), ..tensor.clone() }
}

/// The operand where it lies if the library can read it there, and otherwise a row-major copy.
fn operand(planner: &mut Planner<'_>, tensor: &Tensor, batch: &[usize]) -> Result<(Place, Strides)> {
    let view = tensor.broadcast(&[batch, &sides(&tensor.shape)].concat())?;
    if let (Some(place), Some(strides)) = (view.place.filter(|place| place.offset % ALIGNMENT == 0), strides(&view)) {
        return Ok((place, strides));
    }
    let copy = planner.scratch(view.dtype, &view.shape);
    planner.copy_into(&view, copy.address()?)?;
    Ok((copy.address()?, strides(&copy).expect("the library reads row-major tensors")))
}

/// The library needs one contiguous axis, rows that do not overlap, and one stride for the whole batch.
fn strides(view: &Tensor) -> Option<Strides> {
    let ([side, k], [side_stride, k_stride]) = (sides(&view.shape), sides(&view.strides));
    let outer = |(inner, inner_stride), (size, stride)| {
        let stride = if size == 1 { inner } else { stride };
        ((inner == 1 || inner_stride == 1) && stride >= inner).then_some(stride as i64)
    };
    let k_inner = outer((k, k_stride), (side, side_stride)).map(|outer| (true, outer));
    let (k_inner, outer) = k_inner.or_else(|| Some((false, outer((side, side_stride), (k, k_stride))?)))?;

    // Each matrix stands as one row of a single element.
    let leading = view.shape.len() - 2;
    let (shape, strides) = ([&view.shape[..leading], &[1]].concat().into(), view.strides[..=leading].into());
    let batch = if view.count() == side * k { 0 } else { Tensor { shape, strides, ..view.clone() }.row_stride()? };
    Some(Strides { k_inner, outer, batch: batch as i64 })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Buffer;

    fn of(shape: &[usize], steps: &[usize]) -> Option<(bool, i64, i64)> {
        let view = Tensor { strides: steps.into(), ..Tensor::new(DataType::F16, shape, Buffer::Constant(0).into()) };
        strides(&view).map(|strides| (strides.k_inner, strides.outer, strides.batch))
    }

    #[test]
    fn only_what_the_library_can_read_stays_in_place() {
        assert_eq!(of(&[3, 8], &[24, 1]), Some((true, 24, 0)));
        assert_eq!(of(&[3, 8], &[1, 3]), Some((false, 3, 0)));
        assert_eq!(of(&[1, 1, 8], &[5, 0, 1]), Some((true, 8, 0)));
        assert_eq!(of(&[2, 5, 3, 8], &[120, 24, 8, 1]), Some((true, 8, 24)));
        assert_eq!(of(&[2, 5, 3, 8], &[0, 0, 8, 1]), Some((true, 8, 0)));
        assert_eq!(of(&[2, 5, 3, 8], &[24, 0, 8, 1]), None);
        assert_eq!(of(&[3, 8], &[0, 1]), None);
        assert_eq!(of(&[3, 8], &[16, 2]), None);
    }
}
