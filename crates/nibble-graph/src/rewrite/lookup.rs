//! Rules that turn embeddings into `Lookup`, which reads the same packed copy of a table as a `Linear` does.

use super::site::{Site, described, description};
use crate::schema::{GatherQuantized, MatMulNBits};
use crate::{Attributes, Constant, DataType, Linear, LinearPart, MICROSOFT_DOMAIN, Node, WeightFormat};

/// GatherBlockQuantized on a constant table in MatMulNBits's layout.
pub(super) fn quantized<'a>(site: &mut Site<'_, 'a>) -> Option<Vec<Node<'a>>> {
    let node = site.node_of(MICROSOFT_DOMAIN, "GatherBlockQuantized")?;
    let form = GatherQuantized::read(site.graph, node).ok()?;
    let shape = |slot| Some(site.constant(node.input(slot)?)?.shape.as_slice());
    let zero_points = if node.input(3).is_some() { Some(shape(3)?) } else { None };
    let [n, k] = form.table_shape(shape(0)?, shape(2)?, zero_points).ok()?[..] else { return None };
    let whole_blocks = MatMulNBits::takes_block(form.block) && k.is_multiple_of(form.block);
    if form.codes != DataType::U8 || form.bits == 2 || !form.dtype.is_half() || !whole_blocks || n * k == 0 {
        return None;
    }
    let part = LinearPart { n, weight: node.input(0)?, scales: node.input(2), zero_points: node.input(3), bias: None };
    let linear = Linear::of_one_part(k, WeightFormat::Quantized { bits: form.bits, block: form.block }, part);
    Some(vec![described(&node.name, "Lookup", &[node.input(1)?], node.output(0)?, linear)])
}

/// A Slice that cuts the padding off the last block of looked-up rows gives the `Lookup` the K of the tied `Linear`.
pub(super) fn trim_padding<'a>(site: &mut Site<'_, 'a>) -> Option<Vec<Node<'a>>> {
    let slice = site.node_of("", "Slice")?;
    let lookup = site.private_producer(slice.input(0)?, 1)?;
    let linear = description(lookup, "Lookup")?;
    let WeightFormat::Quantized { block, .. } = linear.format else { return None };
    let single = |slot| site.integers(slice, slot).filter(|list| list.len() == 1).map(|list| list[0]);
    let k = usize::try_from(single(2)?).ok()?;
    let prefix = single(1)? == 0 && (slice.input(4).is_none() || single(4)? == 1);
    let same_blocks = k <= linear.k && k.div_ceil(block) == linear.k.div_ceil(block);
    if !prefix || !same_blocks || !site.is_last_axis(slice.input(0)?, single(3)?) {
        return None;
    }
    Some(vec![described(&lookup.name, "Lookup", &[lookup.input(0)?], slice.output(0)?, Linear { k, ..linear.clone() })])
}

/// Gather of rows from a table that a dense `Linear` holds too, perhaps transposed.
pub(super) fn dense<'a>(site: &mut Site<'_, 'a>) -> Option<Vec<Node<'a>>> {
    let node = site.node_of("", "Gather")?;
    let (source, flipped) = site.behind_transpose(node.input(0)?);
    let table = site.constant(source).filter(|table| table.dtype.is_half() && table.shape.len() == 2)?;
    if !matches!(Attributes::of(node).int("axis", 0).ok()?, 0 | -2) {
        return None;
    }
    let holds_table = |linear: &&Linear| match (linear.format, site.constant(linear.parts[0].weight)) {
        (WeightFormat::Dense { transposed }, Some(weight)) if transposed != flipped => weight == table,
        (WeightFormat::Dense { .. }, Some(weight)) => is_transpose(weight, table),
        _ => false,
    };
    let mut linear = site.graph.nodes.iter().filter_map(|node| description(node, "Linear")).find(holds_table)?.clone();
    linear.parts[0].bias = None;
    Some(vec![described(&node.name, "Lookup", &[node.input(1)?], node.output(0)?, linear)])
}

/// Compares two matrices of 16-bit elements, a band of rows at a time so that both stay in the cache.
fn is_transpose(a: &Constant<'_>, b: &Constant<'_>) -> bool {
    const BAND: usize = 64;
    let (rows, columns) = (a.shape[0], a.shape[1]);
    if a.dtype != b.dtype || b.shape != [columns, rows] {
        return false;
    }
    let (a, b) = (a.bytes.as_chunks::<2>().0, b.bytes.as_chunks::<2>().0);
    (0..rows).step_by(BAND).all(|first| {
        let band = first..rows.min(first + BAND);
        (0..columns).all(|column| band.clone().all(|row| a[row * columns + column] == b[column * rows + row]))
    })
}
