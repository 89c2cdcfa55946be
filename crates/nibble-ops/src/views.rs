//! Operators that only look at a tensor in another way. They launch nothing unless no strides describe the result.

use anyhow::{Context, Result, ensure};
use nibble_graph::nodes::Choose;
use nibble_graph::schema::{INDICES, input_type, limit_slots, optional_input_type, reshaped, resolve_axis};
use nibble_graph::{Attributes, DataType, Graph, Node};

use crate::known::{IntegerList, known_from_all};
use crate::strided::broadcast_shape;
use crate::tensor::row_major;
use crate::types::ELEMENTS;
use crate::{Dims, Op, Planner, Tensor};

enum Change {
    Identity,
    Reshape { allow_zero: bool },
    Flatten { axis: i64 },
    Squeeze(IntegerList),
    Unsqueeze(IntegerList),
    Transpose(Option<Vec<i64>>),
    Expand,
}

struct View {
    change: Change,
    known_from: Option<Vec<usize>>,
}

/// Identity, Reshape, Flatten, Squeeze, Unsqueeze, Transpose and Expand.
pub(crate) fn parse(graph: &Graph<'_>, node: &Node<'_>) -> Result<Box<dyn Op>> {
    let dtype = input_type(graph, node, 0, ELEMENTS)?;
    optional_input_type(graph, node, 1, INDICES)?;
    let attributes = Attributes::of(node);
    let (change, inputs) = match node.op_type.as_str() {
        "Reshape" => (Change::Reshape { allow_zero: attributes.switch("allowzero", false)? }, 2),
        "Flatten" => (Change::Flatten { axis: attributes.int("axis", 1)? }, 1),
        "Squeeze" => (Change::Squeeze(IntegerList::read(node, &attributes, "axes")?), 2),
        "Unsqueeze" => (Change::Unsqueeze(IntegerList::read(node, &attributes, "axes")?), 2),
        "Transpose" => (Change::Transpose(attributes.ints("perm")?.map(<[i64]>::to_vec)), 1),
        "Expand" => (Change::Expand, 2),
        _ => (Change::Identity, 1),
    };
    limit_slots(node, inputs, 1)?;
    attributes.finish()?;
    Ok(Box::new(View { change, known_from: known_from_all(node, dtype) }))
}

/// Resolves axes that must all differ.
pub(crate) fn distinct_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let resolved = axes.iter().map(|&axis| resolve_axis(axis, rank)).collect::<Result<Vec<_>>>()?;
    let distinct = resolved.iter().enumerate().all(|(index, axis)| !resolved[..index].contains(axis));
    ensure!(distinct, "axes {axes:?} name an axis twice");
    Ok(resolved)
}

impl Op for View {
    fn needs_known(&self) -> &[usize] {
        match &self.change {
            Change::Reshape { .. } | Change::Expand => &[1],
            Change::Squeeze(axes) | Change::Unsqueeze(axes) => &axes.slots,
            _ => &[],
        }
    }

    fn known_from(&self) -> Option<Vec<usize>> {
        self.known_from.clone()
    }

    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let input = planner.input(0)?;
        let (shape, rank) = (&input.shape, input.shape.len());
        let result = match &self.change {
            Change::Identity => input.clone(),
            Change::Reshape { allow_zero } => {
                planner.reshape(input, &reshaped(shape, planner.known(1)?, *allow_zero)?)?
            }
            &Change::Flatten { axis } => {
                let (outer, inner) = shape.split_at(if axis == rank as i64 { rank } else { resolve_axis(axis, rank)? });
                planner.reshape(input, &[outer.iter().product(), inner.iter().product()])?
            }
            Change::Squeeze(axes) => {
                let axes = match axes.get(planner)? {
                    None | Some([]) => (0..rank).filter(|&axis| shape[axis] == 1).collect(),
                    Some(axes) => distinct_axes(axes, rank)?,
                };
                ensure!(axes.iter().all(|&axis| shape[axis] == 1), "axes {axes:?} of shape {shape:?} are not all 1");
                let kept: Vec<_> = (0..rank).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]).collect();
                planner.reshape(input, &kept)?
            }
            Change::Unsqueeze(axes) => {
                let axes = axes.get(planner)?.context("the axes are missing")?;
                let mut axes = distinct_axes(axes, rank + axes.len())?;
                axes.sort_unstable();
                let mut wider = shape.clone();
                axes.into_iter().for_each(|axis| wider.insert(axis, 1));
                planner.reshape(input, &wider)?
            }
            Change::Transpose(None) => input.permuted(&(0..rank).rev().collect::<Vec<_>>()),
            Change::Transpose(Some(order)) => {
                ensure!(order.len() == rank, "perm {order:?} does not suit shape {shape:?}");
                input.permuted(&distinct_axes(order, rank)?)
            }
            Change::Expand => {
                let request = planner.known(1)?;
                let sizes: Option<Vec<_>> = request.iter().map(|&size| usize::try_from(size).ok()).collect();
                let sizes = sizes.with_context(|| format!("shape {request:?} has a negative size"))?;
                planner.expanded(input, &broadcast_shape(&[shape, &sizes])?)?
            }
        };
        planner.set_output(0, result);
        Ok(())
    }
}

impl Planner<'_> {
    /// The same elements under a shape of equal count: a view if strides can describe it, else a copy.
    pub(crate) fn reshape(&mut self, tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let strides = if tensor.is_contiguous() { Some(row_major(shape)) } else { reshaped_strides(tensor, shape) };
        Ok(match strides {
            Some(strides) => Tensor { shape: shape.into(), strides, ..tensor.clone() },
            None => Tensor { shape: shape.into(), strides: row_major(shape), ..self.contiguous(tensor)? },
        })
    }
}

/// Cuts the new axes, innermost first, out of runs of old axes that continue each other. The tensor is not empty.
fn reshaped_strides(tensor: &Tensor, shape: &[usize]) -> Option<Dims> {
    let mut old = tensor.shape.iter().zip(&tensor.strides).rev().filter(|(size, _)| **size != 1);
    let (mut left, mut stride) = (1, 1);
    let mut strides = Dims::from_elem(0, shape.len());
    for (new, &size) in strides.iter_mut().zip(shape).rev() {
        while !usize::is_multiple_of(left, size) {
            let (&more, &its_stride) = old.next()?;
            if left == 1 {
                stride = its_stride;
            } else if its_stride != stride * left {
                return None;
            }
            left *= more;
        }
        *new = stride;
        (left, stride) = (left / size, stride * size);
    }
    Some(strides)
}

struct Shape {
    start: i64,
    end: i64,
}

pub(crate) fn parse_shape(_: &Graph<'_>, node: &Node<'_>) -> Result<Box<dyn Op>> {
    limit_slots(node, 1, 1)?;
    let attributes = Attributes::of(node);
    let shape = Shape { start: attributes.int("start", 0)?, end: attributes.int("end", i64::MAX)? };
    attributes.finish()?;
    Ok(Box::new(shape))
}

impl Op for Shape {
    fn known_from(&self) -> Option<Vec<usize>> {
        Some(Vec::new())
    }

    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let shape = &planner.input(0)?.shape;
        let rank = shape.len() as i64;
        let clamp = |axis: i64| if axis < 0 { axis + rank } else { axis }.clamp(0, rank) as usize;
        let sizes: Vec<_> = (clamp(self.start)..clamp(self.end)).map(|axis| shape[axis] as i64).collect();
        planner.set_output(0, Tensor::known(DataType::I64, &[sizes.len()], sizes));
        Ok(())
    }
}

struct ChooseOp {
    node: Choose,
    needs_known: Vec<usize>,
    known_from: Option<Vec<usize>>,
}

pub(crate) fn parse_choose(graph: &Graph<'_>, node: &Node<'_>, choose: &Choose) -> Result<Box<dyn Op>> {
    let dtype = graph[choose.then].dtype;
    ensure!(ELEMENTS.contains(&dtype), "branches of type {dtype} are not supported");
    let needs_known = node.input_slots([choose.condition]);
    Ok(Box::new(ChooseOp { node: *choose, needs_known, known_from: known_from_all(node, dtype) }))
}

impl Op for ChooseOp {
    fn needs_known(&self) -> &[usize] {
        &self.needs_known
    }

    fn known_from(&self) -> Option<Vec<usize>> {
        self.known_from.clone()
    }

    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let Choose { condition, then, otherwise, y } = self.node;
        let condition = planner.known(condition)?;
        ensure!(condition.len() == 1, "the condition has {} elements; it must have one", condition.len());
        planner.set_output(y, planner.input(if condition[0] != 0 { then } else { otherwise })?.clone());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Buffer;

    #[test]
    fn a_slice_of_columns_is_reshaped_in_place_unless_rows_merge() {
        let columns = Tensor::new(DataType::F16, &[2, 3, 24], Buffer::Fault.into()).narrowed(2, 8, 8);
        assert_eq!(reshaped_strides(&columns, &[6, 2, 4]), Some(vec![24, 4, 1].into()));
        assert_eq!(reshaped_strides(&columns, &[3, 2, 8]), Some(vec![48, 24, 1].into()));
        assert_eq!(reshaped_strides(&columns, &[2, 6, 4]), None);
        assert_eq!(reshaped_strides(&columns, &[48]), None);
    }
}
