//! Rules that turn products with constant weights into `Linear`.

use std::collections::HashSet;

use super::site::{Site, described, description};
use crate::schema::{Gemm, MatMulNBits};
use crate::{Attribute, DataType, Graph, Linear, LinearPart, MICROSOFT_DOMAIN, Node, ValueId, WeightFormat};

impl Linear {
    pub(super) fn of_one_part(k: usize, format: WeightFormat, part: LinearPart) -> Self {
        Self { k, format, wide: part.n > 2 * k, parts: vec![part], norm: None, gate: None, side: None }
    }

    pub(super) fn dense(weight: ValueId, k: usize, n: usize, transposed: bool) -> Self {
        let part = LinearPart { n, weight, scales: None, zero_points: None, bias: None };
        Self::of_one_part(k, WeightFormat::Dense { transposed }, part)
    }
}

/// Makes the products of one input all wide if one is, so that they can be fused.
pub(super) fn share_width(graph: &mut Graph<'_>) {
    let is_wide = |node: &&Node<'_>| description(node, "Linear").is_some_and(|linear| linear.wide);
    let inputs: HashSet<_> = graph.nodes.iter().filter(is_wide).map(|node| node.input(0)).collect();
    for node in graph.nodes.iter_mut().filter(|node| inputs.contains(&node.input(0))) {
        if let Some(Attribute::Linear(linear)) = node.attributes.get_mut("linear") {
            linear.wide = true;
        }
    }
}

/// The site's MatMulNBits, if it has 16-bit activations, constant weights, and neither `g_idx` nor float zero points.
pub(super) fn ordinary_matmul(site: &Site<'_, '_>) -> Option<MatMulNBits> {
    let node = site.node_of(MICROSOFT_DOMAIN, "MatMulNBits")?;
    let form = MatMulNBits::read(site.graph, node).ok()?;
    let constant = node.inputs[1..].iter().flatten().all(|&id| site.constant(id).is_some());
    let packed = matches!(form.zero_points, None | Some(DataType::U8));
    (form.dtype.is_half() && constant && packed && node.input(MatMulNBits::GROUPS).is_none()).then_some(form)
}

pub(super) fn quantized<'a>(site: &mut Site<'_, 'a>) -> Option<Vec<Node<'a>>> {
    let (form, node) = (ordinary_matmul(site).filter(|form| form.bits != 2)?, site.node());
    let part = LinearPart {
        n: form.n,
        weight: node.input(MatMulNBits::WEIGHT)?,
        scales: node.input(MatMulNBits::SCALES),
        zero_points: node.input(MatMulNBits::ZERO_POINTS),
        bias: node.input(MatMulNBits::BIAS),
    };
    let linear = Linear::of_one_part(form.k, WeightFormat::Quantized { bits: form.bits, block: form.block }, part);
    Some(vec![described(&node.name, "Linear", &[node.input(0)?], node.output(0)?, linear)])
}

/// MatMul, and Gemm with no factors and at most a bias, whose B is a 16-bit constant matrix or the transpose of one.
pub(super) fn dense<'a>(site: &mut Site<'_, 'a>) -> Option<Vec<Node<'a>>> {
    let node = site.node_of("", "MatMul").or(site.node_of("", "Gemm"))?;
    let form = Gemm::read(site.graph, node).ok()?;
    let (weight, flipped) = site.behind_transpose(node.input(1)?);
    let &[rows, columns] = site.constant(weight)?.shape.as_slice() else { return None };
    let transposed = flipped != form.transpose_b;
    let (k, n) = if transposed { (columns, rows) } else { (rows, columns) };
    let is_bias = |id| form.beta == 1.0 && site.constant(id).is_some_and(|bias| bias.shape == [n]);
    if !form.dtype.is_half()
        || form.transpose_a
        || form.alpha != 1.0
        || k * n == 0
        || !node.input(2).is_none_or(is_bias)
    {
        return None;
    }
    let mut linear = Linear::dense(weight, k, n, transposed);
    linear.parts[0].bias = node.input(2);
    Some(vec![described(&node.name, "Linear", &[node.input(0)?], node.output(0)?, linear)])
}
