//! The attributes and types of LinearAttention and GatedDeltaNet, which are two spellings of one recurrence.

use anyhow::{Context, Result, bail, ensure};
use nibble_graph::schema::{FLOATS, input_type, limit_slots, optional_input_type};
use nibble_graph::{Attributes, DataType, Graph, INTERNAL_DOMAIN, MICROSOFT_DOMAIN, Node};

use super::MOST;

/// The internal LinearAttention that has absorbed its gates and the normalisation of its queries and keys. `decay` and
/// `beta` hold the gates' projections.
pub(super) const FUSED: &str = "DeltaRule";
/// Where that node has the gates' rate, their bias and the queries' factor. GatedDeltaNet has the first two there too.
pub(super) const RATE: usize = 7;
pub(super) const BIAS: usize = 8;
pub(super) const QUERY_FACTOR: usize = 9;

/// The inputs after the query, the key and the value.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    pub past: usize,
    pub decay: usize,
    pub beta: usize,
}

impl Slots {
    /// `None` for any other operator.
    pub fn of(node: &Node<'_>) -> Option<Self> {
        let past = match (node.domain.as_str(), node.op_type.as_str()) {
            (MICROSOFT_DOMAIN, "LinearAttention") | (INTERNAL_DOMAIN, FUSED) => 3,
            (MICROSOFT_DOMAIN, "GatedDeltaNet") => 6,
            _ => return None,
        };
        Some(Self { past, decay: 4, beta: 5 })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Form {
    /// LinearAttention: heads are packed into the last axis, and the state is [key, value].
    Packed { query_heads: usize, heads: usize, fused: bool },
    /// GatedDeltaNet: heads have an axis, and the state is [value, key].
    Net { unit_length: bool, log_rate: bool, beta_sigmoid: bool },
}

pub(super) struct Settings {
    pub form: Form,
    pub slots: Slots,
    pub state_type: DataType,
    pub gate_type: DataType,
    /// 0 for the inverse root of the key's size.
    pub scale: f32,
}

impl Settings {
    pub fn of(graph: &Graph<'_>, node: &Node<'_>) -> Result<Self> {
        let slots = Slots::of(node).context("the operator is no recurrence")?;
        let dtype = input_type(graph, node, 0, FLOATS)?;
        input_type(graph, node, 1, &[dtype])?;
        input_type(graph, node, 2, &[dtype])?;
        let attributes = Attributes::of(node);
        let (form, state_type, gate_type) = if node.op_type == "GatedDeltaNet" {
            (net(graph, node, &attributes)?, DataType::F32, DataType::F32)
        } else {
            let present = node.output(1).map(|id| graph[id].dtype).filter(|dtype| FLOATS.contains(dtype));
            let past = optional_input_type(graph, node, slots.past, FLOATS)?;
            (packed(node, &attributes)?, present.or(past).unwrap_or(dtype), dtype)
        };
        optional_input_type(graph, node, slots.past, &[state_type])?;
        let rule = attributes.string("update_rule", "gated_delta")?;
        let (decays, recalls) = match rule {
            "linear" => (false, false),
            "gated" => (true, false),
            "delta" => (false, true),
            "gated_delta" => (true, true),
            other => bail!("update_rule must be linear, gated, delta or gated_delta, not {other}"),
        };
        for (name, slot, needed) in [("decay", slots.decay, decays), ("beta", slots.beta, recalls)] {
            let given = optional_input_type(graph, node, slot, &[gate_type])?.is_some();
            ensure!(given == needed, "update_rule={rule} {} input {name}", if needed { "needs the" } else { "has no" });
        }
        // A hint for implementations that work in chunks, with no bearing on the result.
        attributes.int("chunk_size", 64)?;
        let scale = attributes.float("scale", 0.0)?;
        attributes.finish()?;
        Ok(Self { form, slots, state_type, gate_type, scale })
    }

    /// What the results are multiplied by.
    pub fn query_scale(&self, key_size: usize) -> f32 {
        if self.scale == 0.0 { (key_size as f32).sqrt().recip() } else { self.scale }
    }
}

fn packed(node: &Node<'_>, attributes: &Attributes<'_, '_>) -> Result<Form> {
    let fused = node.op_type == FUSED;
    limit_slots(node, if fused { QUERY_FACTOR + 1 } else { 6 }, 2)?;
    ensure!(attributes.int("state_window", 0)? == 0, "state_window is not supported");
    let count = |name| {
        let count = usize::try_from(attributes.required_int(name)?).ok().filter(|count| (1..=MOST).contains(count));
        count.with_context(|| format!("{name} must be from 1 to {MOST}"))
    };
    Ok(Form::Packed { query_heads: count("q_num_heads")?, heads: count("kv_num_heads")?, fused })
}

fn net(graph: &Graph<'_>, node: &Node<'_>, attributes: &Attributes<'_, '_>) -> Result<Form> {
    ensure!(attributes.int("state_update_capacity", 0)? == 0, "state_update_capacity is not supported");
    ensure!(node.input(3).is_none(), "cu_seqlens is not supported");
    limit_slots(node, BIAS + 1, 2)?;
    let activation = |name, spellings: &[&str]| match attributes.string(name, "none")? {
        "none" => Ok(false),
        given if spellings.contains(&given) => Ok(true),
        other => bail!("{name} must be none or {}, not {other}", spellings[0]),
    };
    let log_rate = activation("gate_activation", &["qwen", "softplus"])?;
    // It belongs to other activations.
    attributes.float("gate_lower_bound", 0.0)?;
    for slot in [RATE, BIAS] {
        let given = optional_input_type(graph, node, slot, &[DataType::F32])?.is_some();
        ensure!(given == log_rate, "a_log, dt_bias and gate_activation=qwen go together");
    }
    let beta_sigmoid = activation("beta_activation", &["sigmoid"])?;
    Ok(Form::Net { unit_length: attributes.switch("qk_l2_norm", false)?, log_rate, beta_sigmoid })
}
