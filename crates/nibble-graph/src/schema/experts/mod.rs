//! MoE and QMoE.

mod layout;
mod weights;

use anyhow::{Context, Result, bail, ensure};

pub use self::layout::ExpertLayout;
use self::weights::{Format, Slots};
use super::{FLOATS, input_type, limit_slots, optional_input_type, required_output};
use crate::nodes::{ExpertActivation, Experts, ExpertsForm, Mlp, Projection, Weighting};
use crate::{Attribute, Attributes, Graph, MICROSOFT_DOMAIN, Node};

/// One warp holds a token's choices, a shared expert among them, and one block has a thread for each expert.
const MOST_WINNERS: usize = 31;
const MOST_EXPERTS: usize = 1023;
/// QMoE's input of shares that are not derived from the scores.
const ROUTER_WEIGHTS: usize = 14;

/// A node that has been read, but for the byte order of its integer weights, which may take a look at them.
pub struct Moe {
    experts: Experts,
    /// What the attribute `weights_prepacked` says, if anything.
    prepacked: Option<bool>,
}

impl Moe {
    pub fn describes(node: &Node<'_>) -> bool {
        node.is(MICROSOFT_DOMAIN, "MoE") || node.is(MICROSOFT_DOMAIN, "QMoE")
    }

    /// Whether ONNX Runtime's CPU provider, given this node, either computes what it means or refuses it. It takes any
    /// integer weights for plain ones, and ignores two of the attributes for routing.
    pub fn is_safe_on_cpu(node: &Node<'_>) -> bool {
        let int = |name, default| match node.attributes.get(name) {
            Some(Attribute::Int(value)) => *value,
            _ => default,
        };
        (node.op_type == "MoE" || int("weights_prepacked", -1) == 0)
            && int("normalize_routing_weights", 0) == 1
            && int("use_sparse_mixer", 0) == 0
    }

    /// Reads no weights.
    pub fn read(graph: &Graph<'_>, node: &Node<'_>) -> Result<Self> {
        let quantized = node.op_type == "QMoE";
        let attributes = Attributes::of(node);
        let dtype = input_type(graph, node, 0, FLOATS)?;
        input_type(graph, node, 1, &[dtype])?;
        let format = if quantized { Format::read(&attributes)? } else { Format::FLOATS };
        limit_slots(node, if quantized { 17 } else { 8 }, 1)?;
        optional_input_type(graph, node, ROUTER_WEIGHTS, &[dtype])?;

        let read = |fc| weights::read(graph, node, &attributes, format, Slots::of(fc, quantized), dtype);
        let (count, first) = read(1)?.context("fc1 has no weights")?;
        let (down_count, down) = read(2)?.context("fc2 has no weights")?;
        let third = read(3)?;
        ensure!(
            down_count == count && third.is_none_or(|third| third.0 == count),
            "fc1 has {count} experts, and another projection has not"
        );
        let form = |Projection { weights, .. }: Projection| (weights.coding, weights.scales.map(|id| graph[id].dtype));
        ensure!(third.is_none_or(|third| form(third.1) == form(first)), "fc3 must have fc1's bits and type of scales");
        let (activation, gated) = read_activation(&attributes)?;
        let routed = arrange(first, third.map(|third| third.1), down, gated, attributes.int("swiglu_fusion", 0)?)?;
        let (hidden, inner) = (down.weights.rows, down.weights.k);

        let winners = attributes.int("k", 1)?;
        ensure!((1..=count as i64).contains(&winners), "k is {winners}; it must be from 1 to the {count} experts");
        let winners = winners as usize;
        ensure!(winners <= MOST_WINNERS, "k is {winners}, and the limit is {MOST_WINNERS}");
        ensure!(count <= MOST_EXPERTS, "there are {count} experts, and the limit is {MOST_EXPERTS}");
        let weighting = read_weighting(&attributes, node.input(ROUTER_WEIGHTS).is_some(), winners)?;
        attributes.finish()?;

        let [x, scores] = [0, 1].map(|slot| node.input(slot).expect("its type has been read"));
        for (name, id, width) in [("input", x, hidden), ("router_probs", scores, count)] {
            let last = graph[id].shape.as_ref().and_then(|shape| *shape.last()?).unwrap_or(width);
            ensure!(last == width, "the last axis of {name} has size {last}, but the weights need {width}");
        }
        let experts = Experts {
            x,
            scores,
            given_weights: node.input(ROUTER_WEIGHTS),
            residual: None,
            y: required_output(node)?,
            form: ExpertsForm { count, winners, hidden, inner, weighting, activation },
            routed,
            shared: None,
            next_norm: None,
        };
        Ok(Self { experts, prepacked: format.prepacked })
    }

    /// Settles the byte order. `option` decides where the node does not.
    pub fn into_experts(mut self, graph: &Graph<'_>, option: ExpertLayout) -> Result<Experts> {
        layout::settle(graph, &mut self.experts, self.prepacked, option)?;
        Ok(self.experts)
    }
}

/// The activation, and whether it needs a gate and an up projection. Only SwiGLU has parameters.
fn read_activation(attributes: &Attributes<'_, '_>) -> Result<(ExpertActivation, bool)> {
    let swiglu = ExpertActivation::Swiglu {
        alpha: attributes.float("activation_alpha", 1.0)?,
        beta: attributes.float("activation_beta", 0.0)?,
        limit: attributes.float("swiglu_limit", f32::INFINITY)?,
        limit_after: attributes.switch("swiglu_limit_after_activation", false)?,
    };
    Ok(match attributes.string("activation_type", "relu")? {
        "identity" => (ExpertActivation::Identity, false),
        "relu" => (ExpertActivation::Relu, false),
        "relu2" => (ExpertActivation::Relu2, false),
        "gelu" => (ExpertActivation::GeluTanh, false),
        "silu" => (ExpertActivation::Silu, false),
        "geglu" => (ExpertActivation::GeluTanh, true),
        "swiglu" => (swiglu, true),
        other => bail!("activation_type {other:?} is not supported"),
    })
}

/// Finds the gate and the up projection in fc1 and fc3, and checks the widths against each other.
fn arrange(first: Projection, third: Option<Projection>, down: Projection, gated: bool, fusion: i64) -> Result<Mlp> {
    let (hidden, inner, fused) = (down.weights.rows, down.weights.k, gated && third.is_none());
    ensure!((0..=2).contains(&fusion), "swiglu_fusion is {fusion}; it must be 0, 1 or 2");
    ensure!(fused || fusion == 0, "swiglu_fusion is {fusion}, which needs a gated activation and no fc3");
    for (name, projection, rows) in [("fc1", Some(first), inner << u8::from(fused)), ("fc3", third, inner)] {
        let Some(Projection { weights, .. }) = projection else { continue };
        ensure!(
            (weights.rows, weights.k) == (rows, hidden),
            "{name} maps {} inputs to {} outputs, but fc2 and the activation need {hidden} to {rows}",
            weights.k,
            weights.rows
        );
    }
    let (gate, up) = match fusion {
        _ if !fused => (first, third),
        2 => (first, Some(Projection { first: inner, ..first })),
        // The first published gpt-oss leaves the attribute out, and means 1.
        _ => (Projection { spacing: 2, ..first }, Some(Projection { first: 1, spacing: 2, ..first })),
    };
    Ok(Mlp { gate, up, down })
}

fn read_weighting(attributes: &Attributes<'_, '_>, given: bool, winners: usize) -> Result<Weighting> {
    let normalized = attributes.switch("normalize_routing_weights", false)?;
    Ok(if attributes.switch("use_sparse_mixer", false)? {
        ensure!(winners == 2, "use_sparse_mixer needs k = 2, not {winners}");
        ensure!(!normalized && !given, "use_sparse_mixer excludes normalize_routing_weights and router_weights");
        Weighting::SparseMixer
    } else if given {
        Weighting::Given { normalized }
    } else if normalized {
        Weighting::SoftmaxOfWinners
    } else {
        Weighting::SoftmaxOfAll
    })
}
