//! Rules that move a `Linear`'s neighbours into it.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use nibble_graph::nodes::{Experts, LinearNode};
use nibble_graph::{Attribute, Attributes, Constant, Graph, Linear, Node, Norm, ValueId, WeightFormat};

use crate::site::{Replacement, Site, either_order};

/// The node as a `Linear` with nothing fused around it but biases.
pub(crate) fn plain<'n>(node: &'n Node<'_>) -> Option<&'n LinearNode> {
    node.as_typed::<LinearNode>().filter(|product| product.is_plain())
}

/// Whether the parts of two plain products can be parts of one.
pub(super) fn are_siblings(first: &LinearNode, second: &LinearNode) -> bool {
    let kind = |LinearNode { x, linear, .. }: &LinearNode| {
        (*x, linear.k, linear.format, linear.wide, linear.parts[0].zero_points.is_some())
    };
    kind(first) == kind(second)
}

/// The plain products of `x`, from the site on.
fn products_of<'s, 'a>(site: &'s Site<'_, 'a>, x: ValueId) -> impl Iterator<Item = (&'s Node<'a>, &'s LinearNode)> {
    site.readers(x).into_iter().filter(|(at, _)| *at >= site.at).filter_map(|(_, node)| Some((node, plain(node)?)))
}

fn rows(linear: &Linear) -> usize {
    linear.parts.iter().map(|part| part.n).sum()
}

/// Add of a constant `[N]`.
pub(crate) fn bias<'a>(site: &mut Site<'_, 'a>) -> Replacement<'a> {
    let add = site.node_of("", "Add")?;
    either_order(add)?.into_iter().find_map(|(product, bias)| {
        let node = site.private_producer(product, 1)?;
        let mut fused = LinearNode { y: add.output(0)?, ..plain(node)?.clone() };
        let [part] = &mut fused.linear.parts[..] else { return None };
        site.constant(bias).filter(|bias| bias.shape == [part.n] && part.bias.is_none())?;
        part.bias = Some(bias);
        Some(vec![Node::from_typed(&node.name, fused)])
    })
}

/// Projections of one input become one `Linear` and a Split, which is a view.
pub(crate) fn siblings<'a>(site: &mut Site<'_, 'a>) -> Replacement<'a> {
    let first = plain(site.node())?;
    let family = products_of(site, first.x).map(|(_, product)| product).filter(|other| are_siblings(first, other));
    let family: Vec<_> = family.collect();
    if family.len() < 2 {
        return None;
    }
    let parts = family.iter().flat_map(|product| product.linear.parts.clone()).collect();
    let (outputs, widths): (Vec<_>, Vec<_>) = family.iter().map(|one| (one.y, rows(&one.linear) as i64)).unzip();
    let (name, x, merged) = (site.node().name.clone(), first.x, Linear { parts, ..first.linear.clone() });
    let joined = site.graph.add_intermediate(format!("{name}/joined"), site.graph[x].dtype);
    let widths = site.graph.add_constant(format!("{name}/widths"), Constant::from_integers(&[widths.len()], &widths));
    let split = Node::new(&name, "", "Split", [joined, widths], outputs).with("axis", Attribute::Int(-1));
    Some(vec![Node::from_typed(name, LinearNode::new(merged, x, joined)), split])
}

/// Add of a tensor that is no constant. Of two products, the later takes the earlier as its residual.
pub(crate) fn residual<'a>(site: &mut Site<'_, 'a>) -> Replacement<'a> {
    let add = site.node_of("", "Add")?;
    let mut orders = either_order(add)?;
    orders.sort_by_key(|&(_, other)| site.position(other));
    orders.into_iter().find_map(|(product, other)| {
        let node = site.private_producer(product, 1).filter(|_| site.constant(other).is_none())?;
        let fused = LinearNode { residual: Some(other), y: add.output(0)?, ..plain(node)?.clone() };
        Some(vec![Node::from_typed(&node.name, fused)])
    })
}

/// A narrow dense projection joins a quantised one of the same input. The site is the earlier of the two.
pub(crate) fn side<'a>(site: &mut Site<'_, 'a>) -> Replacement<'a> {
    const MOST_SIDE_ROWS: usize = 256;
    let first = plain(site.node())?;
    let is_dense = |linear: &Linear| matches!(linear.format, WeightFormat::Dense { .. });
    let find = |suits: &dyn Fn(&Linear) -> bool| {
        products_of(site, first.x).find(|(_, product)| product.linear.k == first.linear.k && suits(&product.linear))
    };
    let (node, main) = find(&|linear| !is_dense(linear))?;
    let (_, side) = find(&|linear| is_dense(linear) && rows(linear) <= MOST_SIDE_ROWS)?;
    // A launch can check only one output against its input, so the other must not lie in the caller's memory.
    if ![main.y, side.y].contains(&first.y) || site.is_output(side.y) {
        return None;
    }
    let mut fused = LinearNode { side_y: Some(side.y), ..main.clone() };
    fused.linear.side = Some(Box::new(side.linear.clone()));
    Some(vec![Node::from_typed(&node.name, fused)])
}

/// The Shape of an RMS norm's output is that of its input, so it need not keep the norm from being fused.
pub(crate) fn shape_of_norm<'a>(site: &mut Site<'_, 'a>) -> Replacement<'a> {
    let shape = site.node_of("", "Shape")?;
    let before_norm =
        |&id: &ValueId| site.producer(id).filter(|norm| norm.is_rms_norm() && norm.output(0) == Some(id))?.input(0);
    let source = std::iter::successors(before_norm(&shape.input(0)?), before_norm).last()?;
    Some(vec![Node { inputs: vec![Some(source)], ..shape.clone() }])
}

/// An RMS norm that only one `Linear` reads. That hands the result on if it is a router, to its experts, or if it is a
/// head whose hidden states the graph gives out.
pub(crate) fn norm<'a>(site: &mut Site<'_, 'a>) -> Replacement<'a> {
    let product = site.typed::<LinearNode>().filter(|product| product.linear.norm.is_none())?;
    let norm = site.producer(product.x).filter(|norm| norm.is_rms_norm())?;
    let shared = site.private_producer(product.x, 1).is_none();
    let can_hand_on = || match site.readers(product.x)[..] {
        // The caller may put that output over one of its inputs, so the launch must read none.
        [_] if site.is_output(product.x) => {
            product.residual.is_none() && norm.input(0).and_then(|x| site.producer(x)).is_some()
        }
        [(first, _), (_, second)] => {
            site.private_producer(product.x, 2).is_some() && first == site.at && second.as_typed::<Experts>().is_some()
        }
        _ => false,
    };
    // Other widths would need padded rows.
    if shared && !(can_hand_on() && product.linear.k.is_multiple_of(8)) {
        return None;
    }
    let (x, gain, attributes) = (norm.input(0)?, norm.input(1)?, Attributes::of(norm));
    let epsilon = attributes.float("epsilon", 1e-5).ok()?;
    let ordinary = site.is_last_axis(x, attributes.int("axis", -1).ok()?)
        && attributes.int("stash_type", 1).ok()? == 1
        && attributes.finish().is_ok()
        && norm.outputs.iter().flatten().eq([&product.x])
        && site.constant(gain)?.shape == [product.linear.k]
        && [x, gain].iter().all(|&id| site.graph[id].dtype == site.graph[product.x].dtype);
    let mut fused = LinearNode { x, normalized: shared.then_some(product.x), ..product.clone() };
    fused.linear.norm = Some(Norm { gain, epsilon });
    site.becomes(ordinary.then_some(fused)?)
}

/// Offers a `Linear`'s norm to the product or the experts that compute its input: see [`LinearNode::next_norm`].
pub(crate) fn offer_norms(graph: &mut Graph<'_>) -> Result<()> {
    // Where the nodes that have not taken a norm on are, by their results.
    let mut free: HashMap<ValueId, usize> = HashMap::new();
    for at in 0..graph.nodes.len() {
        if let Some(experts) = graph.nodes[at].as_typed::<Experts>() {
            free.insert(experts.y, at);
        }
        let Some(product) = graph.nodes[at].as_typed::<LinearNode>().cloned() else { continue };
        if product.linear.gate.is_none() {
            free.insert(product.y, at);
        }
        // Other widths would need padded rows.
        if let Some(norm) = product.linear.norm.filter(|_| product.linear.k.is_multiple_of(8))
            && let Some(earlier) = free.remove(&product.x)
        {
            let result =
                graph.add_intermediate(format!("{}/normalized", graph[product.x].name), graph[product.x].dtype);
            let (before, next_norm) = (&mut graph.nodes[earlier], Some((norm, result)));
            if let Some(linear) = before.as_typed::<LinearNode>() {
                *before = Node::from_typed(&before.name, LinearNode { next_norm, ..linear.clone() });
            } else if let Some(experts) = before.as_typed::<Experts>() {
                *before = Node::from_typed(&before.name, Experts { next_norm, ..experts.clone() });
            }
            graph.nodes[at] =
                Node::from_typed(&graph.nodes[at].name, LinearNode { handed_over: Some(result), ..product });
        }
    }
    Ok(())
}

/// Sets [`LinearNode::follows_product`].
pub(crate) fn note_chains<'a>(site: &mut Site<'_, 'a>) -> Replacement<'a> {
    let product = site.typed::<LinearNode>()?;
    site.producer(product.x)?.as_typed::<LinearNode>().filter(|before| before.y == product.x)?;
    site.becomes(LinearNode { follows_product: true, ..product.clone() })
}

/// Sets [`LinearNode::may_route`].
pub(crate) fn note_routers(graph: &mut Graph<'_>) -> Result<()> {
    let routed: HashSet<_> = graph.nodes.iter().filter_map(|node| Some(node.as_typed::<Experts>()?.x)).collect();
    for node in &mut graph.nodes {
        if let Some(product) = node.as_typed::<LinearNode>()
            && routed.contains(&product.normalized.unwrap_or(product.x))
        {
            *node = Node::from_typed(&node.name, LinearNode { may_route: true, ..product.clone() });
        }
    }
    Ok(())
}
