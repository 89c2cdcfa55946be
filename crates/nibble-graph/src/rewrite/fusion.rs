//! Rules that move a `Linear`'s neighbours into it, and one for the arithmetic on the attention mask.

use super::site::{Site, described, description, either_order, plain_linear};
use crate::schema::INDICES;
use crate::{Attribute, Attributes, Constant, INTERNAL_DOMAIN, Linear, Node, Norm, WeightFormat};

/// Add of a constant `[N]`.
pub(super) fn bias<'a>(site: &mut Site<'_, 'a>) -> Option<Vec<Node<'a>>> {
    let add = site.node_of("", "Add")?;
    either_order(add)?.into_iter().find_map(|(product, bias)| {
        let node = site.private_producer(product, 1)?;
        let mut linear = plain_linear(node)?.clone();
        let [part] = &mut linear.parts[..] else { return None };
        site.constant(bias).filter(|bias| bias.shape == [part.n] && part.bias.is_none())?;
        part.bias = Some(bias);
        Some(vec![described(&node.name, "Linear", &[node.input(0)?], add.output(0)?, linear)])
    })
}

/// Whether the parts of two plain `Linear` nodes can be parts of one.
pub(super) fn are_siblings(first: &Node<'_>, second: &Node<'_>) -> bool {
    let kind = |node: &Node<'_>| {
        let linear = plain_linear(node)?;
        Some((node.input(0), linear.k, linear.format, linear.wide, linear.parts[0].zero_points.is_some()))
    };
    kind(first).is_some() && kind(first) == kind(second)
}

/// Projections of one input become one `Linear` and a Split, which is a view.
pub(super) fn siblings<'a>(site: &mut Site<'_, 'a>) -> Option<Vec<Node<'a>>> {
    let first = site.node();
    let mut merged = Linear { parts: Vec::new(), ..plain_linear(first)?.clone() };
    let nodes = &site.graph.nodes;
    let family: Vec<usize> = (site.at..nodes.len()).filter(|&index| are_siblings(first, &nodes[index])).collect();
    if family.len() < 2 {
        return None;
    }
    let (name, input, mut widths) = (first.name.clone(), first.input(0)?, Vec::new());
    for &index in &family {
        let parts = &plain_linear(&nodes[index])?.parts;
        widths.push(parts.iter().map(|part| part.n as i64).sum());
        merged.parts.extend_from_slice(parts);
    }
    let outputs: Vec<_> = family.iter().filter_map(|&index| site.graph.nodes[index].outputs[0].take()).collect();
    let joined = site.graph.add_intermediate(format!("{name}/joined"), site.graph[input].dtype);
    let widths = site.graph.add_constant(format!("{name}/widths"), Constant::from_integers(&[widths.len()], &widths));
    let split = Node::new(&name, "", "Split", [joined, widths], outputs).with("axis", Attribute::Int(-1));
    Some(vec![described(&name, "Linear", &[input], joined, merged), split])
}

/// Add of a tensor that is no constant. Of two products, the later takes the earlier as its residual.
pub(super) fn residual<'a>(site: &mut Site<'_, 'a>) -> Option<Vec<Node<'a>>> {
    let add = site.node_of("", "Add")?;
    let mut orders = either_order(add)?;
    orders.sort_by_key(|&(_, other)| site.position(other));
    orders.into_iter().find_map(|(product, other)| {
        let node = site.private_producer(product, 1).filter(|_| site.constant(other).is_none())?;
        Some(vec![described(
            &node.name,
            "Linear",
            &[node.input(0)?, other],
            add.output(0)?,
            plain_linear(node)?.clone(),
        )])
    })
}

/// A narrow dense projection joins a quantised one of the same input. The site is the earlier of the two.
pub(super) fn side<'a>(site: &mut Site<'_, 'a>) -> Option<Vec<Node<'a>>> {
    const MOST_SIDE_ROWS: usize = 256;
    let (nodes, input) = (&site.graph.nodes, site.node().input(0));
    let k = plain_linear(site.node())?.k;
    let find = |dense: bool| {
        (site.at..nodes.len()).filter(|&index| nodes[index].input(0) == input).find_map(|index| {
            let linear = plain_linear(&nodes[index]).filter(|linear| linear.k == k)?;
            let rows: usize = linear.parts.iter().map(|part| part.n).sum();
            let suits = if matches!(linear.format, WeightFormat::Dense { .. }) {
                dense && rows <= MOST_SIDE_ROWS
            } else {
                !dense
            };
            suits.then(|| (index, linear.clone()))
        })
    };
    let ((main_at, main), (side_at, side)) = (find(false)?, find(true)?);
    // A launch can check only one output against its input, so the other must not lie in the caller's memory.
    if main_at.min(side_at) != site.at || site.graph.outputs.contains(&nodes[side_at].output(0)?) {
        return None;
    }
    let linear = Linear { side: Some(Box::new(side)), ..main };
    let mut fused = described(&nodes[main_at].name, "Linear", &[input?], nodes[main_at].output(0)?, linear);
    fused.outputs = [main_at, side_at].map(|index| site.graph.nodes[index].outputs[0].take()).into();
    Some(vec![fused])
}

/// The Shape of an RMS norm's output is that of its input, so it need not keep the norm from being fused.
pub(super) fn shape_of_norm<'a>(site: &mut Site<'_, 'a>) -> Option<Vec<Node<'a>>> {
    let shape = site.node_of("", "Shape")?;
    let norm = site.producer(shape.input(0)?).filter(|norm| norm.is_rms_norm() && norm.output(0) == shape.input(0))?;
    Some(vec![Node { inputs: vec![norm.input(0)], ..shape.clone() }])
}

/// An RMS norm that only one `Linear` reads.
pub(super) fn norm<'a>(site: &mut Site<'_, 'a>) -> Option<Vec<Node<'a>>> {
    let node = site.node();
    let linear = description(node, "Linear").filter(|linear| linear.norm.is_none())?;
    let normed = node.input(0)?;
    let norm = site.private_producer(normed, 1).filter(|norm| norm.is_rms_norm())?;
    let (input, gain, attributes) = (norm.input(0)?, norm.input(1)?, Attributes::of(norm));
    let epsilon = attributes.float("epsilon", 1e-5).ok()?;
    let ordinary = site.is_last_axis(input, attributes.int("axis", -1).ok()?)
        && attributes.int("stash_type", 1).ok()? == 1
        && attributes.finish().is_ok()
        && norm.outputs.iter().flatten().eq([&normed])
        && site.constant(gain)?.shape == [linear.k]
        && [input, gain].iter().all(|&id| site.graph[id].dtype == site.graph[normed].dtype);
    let inputs: Vec<_> = [input].into_iter().chain(node.input(1)).collect();
    let fused = Linear { norm: Some(Norm { gain, epsilon }), ..linear.clone() };
    let fused = described(&node.name, "Linear", &inputs, node.output(0)?, fused);
    ordinary.then_some(vec![Node { outputs: node.outputs.clone(), ..fused }])
}

/// ReduceSum, Sub of one constant, and Cast, all on integers, become the internal `ReduceSum`. Beyond ONNX's attributes
/// it has `subtract`, `to`, and `least_rank`, the rank of the constant.
pub(super) fn mask_sum<'a>(site: &mut Site<'_, 'a>) -> Option<Vec<Node<'a>>> {
    let cast = site.node_of("", "Cast")?;
    let sub = site.private_producer(cast.input(0)?, 1).filter(|node| node.is("", "Sub"))?;
    let sum = site.private_producer(sub.input(0)?, 1).filter(|node| node.is("", "ReduceSum"))?;
    let constant = site.constant(sub.input(1)?)?;
    let [amount] = constant.to_integers()?[..] else { return None };
    let to = Some(site.graph[cast.output(0)?].dtype).filter(|dtype| INDICES.contains(dtype))?;
    let fused = Node { domain: INTERNAL_DOMAIN.into(), outputs: cast.outputs.clone(), ..sum.clone() }
        .with("subtract", Attribute::Int(amount))
        .with("to", Attribute::Int(to.to_onnx().into()))
        .with("least_rank", Attribute::Int(constant.shape.len() as i64));
    Some(vec![fused])
}
