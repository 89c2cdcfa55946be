//! Slice and Split, which are views, and Concat.

use anyhow::{Context, Result, ensure};
use nibble_graph::schema::{INDICES, input_type, limit_slots, optional_input_type, resolve_axis};
use nibble_graph::{Attributes, Graph, Node};

use crate::known::{IntegerList, known_from_all, used_slots};
use crate::types::ELEMENTS;
use crate::views::distinct_axes;
use crate::{Op, Planner, Tensor};

struct Slice {
    bounds: Vec<usize>,
    known_from: Option<Vec<usize>>,
}

pub(crate) fn parse_slice(graph: &Graph<'_>, node: &Node<'_>) -> Result<Box<dyn Op>> {
    limit_slots(node, 5, 1)?;
    Attributes::of(node).finish()?;
    let dtype = input_type(graph, node, 0, ELEMENTS)?;
    let bounds = used_slots(node, 1);
    bounds.iter().try_for_each(|&slot| input_type(graph, node, slot, INDICES).map(drop))?;
    Ok(Box::new(Slice { bounds, known_from: known_from_all(node, dtype) }))
}

/// The first index and the number of indices that a slice takes from an axis of `size`.
fn slice_range(size: usize, start: i64, end: i64, step: i64) -> (usize, usize) {
    if size == 0 {
        return (0, 0);
    }
    let size = size as i64;
    let [start, end] = [start, end].map(|index| if index < 0 { index + size } else { index });
    let (first, span) = if step > 0 {
        let first = start.clamp(0, size);
        (first, end.clamp(0, size) - first)
    } else {
        let first = start.clamp(0, size - 1);
        (first, first - end.clamp(-1, size - 1))
    };
    (first as usize, (span.max(0) as u64).div_ceil(step.unsigned_abs()) as usize)
}

impl Op for Slice {
    fn needs_known(&self) -> &[usize] {
        &self.bounds
    }

    fn known_from(&self) -> Option<Vec<usize>> {
        self.known_from.clone()
    }

    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let (input, starts, ends) = (planner.input(0)?, planner.known(1)?, planner.known(2)?);
        let (all_axes, ones): (Vec<_>, _) = ((0..starts.len() as i64).collect(), vec![1; starts.len()]);
        let axes = distinct_axes(planner.optional_known(3)?.unwrap_or(&all_axes), input.shape.len())?;
        let steps = planner.optional_known(4)?.unwrap_or(&ones);
        ensure!([ends.len(), axes.len(), steps.len()] == [starts.len(); 3], "the bounds differ in length");
        ensure!(!steps.contains(&0), "a step is 0");

        let mut shape = input.shape.clone();
        let mut cuts = vec![(0, 1); shape.len()];
        for (index, &axis) in axes.iter().enumerate() {
            let (first, length) = slice_range(shape[axis], starts[index], ends[index], steps[index]);
            (shape[axis], cuts[axis]) = (length, (first, if length > 1 { steps[index] } else { 1 }));
        }
        let view = input.view(&shape, |strides| {
            let stepped = strides.iter().zip(&cuts).map(|(stride, &(_, step))| stride.wrapping_mul(step as usize));
            (stepped.collect(), strides.iter().zip(&cuts).map(|(stride, (first, _))| stride * first).sum())
        });
        // Only the copy kernel reads a stride that steps back.
        if view.place.is_some() && cuts.iter().any(|&(_, step)| step < 0) {
            let known = || view.known.as_ref().map(|known| Ok(known.to_vec()));
            return planner.produce(view.dtype, &shape, known, |planner, output| planner.copy_strided(&view, output));
        }
        planner.set_output(0, view);
        Ok(())
    }
}

struct Split {
    axis: i64,
    sizes: IntegerList,
    outputs: usize,
    /// Whether the last part may be smaller than the others, when no sizes are given.
    uneven: bool,
    known_from: Option<Vec<usize>>,
}

pub(crate) fn parse_split(graph: &Graph<'_>, node: &Node<'_>) -> Result<Box<dyn Op>> {
    limit_slots(node, 2, node.outputs.len())?;
    let dtype = input_type(graph, node, 0, ELEMENTS)?;
    optional_input_type(graph, node, 1, INDICES)?;
    let (attributes, outputs) = (Attributes::of(node), node.outputs.len());
    let (axis, sizes) = (attributes.int("axis", 0)?, IntegerList::read(node, &attributes, "split")?);
    let count = attributes.optional_int("num_outputs")?;
    ensure!(count.is_none_or(|count| count == outputs as i64), "num_outputs differs from the number of outputs");
    attributes.finish()?;
    Ok(Box::new(Split { axis, sizes, outputs, uneven: count.is_some(), known_from: known_from_all(node, dtype) }))
}

impl Op for Split {
    fn needs_known(&self) -> &[usize] {
        &self.sizes.slots
    }

    fn known_from(&self) -> Option<Vec<usize>> {
        self.known_from.clone()
    }

    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let input = planner.input(0)?;
        let axis = resolve_axis(self.axis, input.shape.len())?;
        let total = input.shape[axis] as i64;
        let sizes = self.sizes.get(planner)?.map(<[i64]>::to_vec).unwrap_or_else(|| {
            let mut sizes = vec![input.shape[axis].div_ceil(self.outputs) as i64; self.outputs];
            if self.uneven {
                sizes[self.outputs - 1] = total - sizes[1..].iter().sum::<i64>();
            }
            sizes
        });
        let in_range = sizes.len() == self.outputs && sizes.iter().all(|size| (0..=total).contains(size));
        ensure!(
            in_range && sizes.iter().sum::<i64>() == total,
            "an axis of {total} cannot be split into {} parts of sizes {sizes:?}",
            self.outputs
        );
        let mut start = 0;
        for (slot, size) in sizes.into_iter().enumerate() {
            planner.set_output(slot, input.narrowed(axis, start, size as usize));
            start += size as usize;
        }
        Ok(())
    }
}

struct Concat {
    axis: i64,
    inputs: usize,
    known_from: Option<Vec<usize>>,
}

pub(crate) fn parse_concat(graph: &Graph<'_>, node: &Node<'_>) -> Result<Box<dyn Op>> {
    let (dtype, inputs) = (input_type(graph, node, 0, ELEMENTS)?, node.inputs.len());
    limit_slots(node, inputs, 1)?;
    (1..inputs).try_for_each(|slot| input_type(graph, node, slot, &[dtype]).map(drop))?;
    let attributes = Attributes::of(node);
    let axis = attributes.required_int("axis")?;
    attributes.finish()?;
    Ok(Box::new(Concat { axis, inputs, known_from: known_from_all(node, dtype) }))
}

impl Op for Concat {
    fn known_from(&self) -> Option<Vec<usize>> {
        self.known_from.clone()
    }

    fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let inputs = (0..self.inputs).map(|slot| planner.input(slot)).collect::<Result<Vec<_>>>()?;
        let mut shape = inputs[0].shape.clone();
        let axis = resolve_axis(self.axis, shape.len())?;
        for input in &inputs[1..] {
            let agrees = |size: &&usize| input.shape[..] == [&shape[..axis], &[**size], &shape[axis + 1..]].concat();
            let size = input.shape.get(axis).filter(agrees);
            shape[axis] += size.with_context(|| {
                format!("shapes {:?} and {:?} cannot be joined along axis {axis}", inputs[0].shape, input.shape)
            })?;
        }
        let on_host = || {
            let outer: usize = shape[..axis].iter().product();
            let parts: Vec<_> = inputs.iter().map(|input| input.known.as_deref()).collect::<Option<_>>()?;
            let row =
                |row: usize| parts.iter().flat_map(move |part| &part[part.len() / outer * row..][..part.len() / outer]);
            Some(Ok((0..outer).flat_map(row).copied().collect()))
        };
        planner.produce(inputs[0].dtype, &shape, on_host, |planner, output: &Tensor| {
            let mut start = 0;
            for input in &inputs {
                planner.copy_strided(input, &output.narrowed(axis, start, input.shape[axis]))?;
                start += input.shape[axis];
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slice_bounds_are_clamped_in_both_directions() {
        assert_eq!(slice_range(10, 2, i64::MAX, 3), (2, 3));
        assert_eq!(slice_range(10, -3, -1, 1), (7, 2));
        assert_eq!(slice_range(10, 5, 2, 1).1, 0);
        assert_eq!(slice_range(10, -1, i64::MIN, -1), (9, 10));
        assert_eq!(slice_range(10, 20, 3, -4), (9, 2));
        assert_eq!(slice_range(0, -1, i64::MIN, -1), (0, 0));
    }
}
