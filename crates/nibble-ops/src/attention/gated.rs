//! The gated attention of hybrids. `hybrid/gated_attention.rs` moves its norms, rotations and gate into the node.
//!
//! The query then holds each head followed by its gate, the tables are in fp32, and the positions are the output of a
//! `CheckPositions` node.

use anyhow::{Result, ensure};
use nibble_graph::{Attribute, Attributes, Graph, INTERNAL_DOMAIN, Node, ValueId};

use super::general;
use super::problem::Problem;
use super::settings::{Settings, slot};
use crate::rotary::Sections;
use crate::strided::Walk;
use crate::{Planner, Tensor};

const MOST_HEAD_SIZE: usize = 256;

/// What an attention node can absorb.
pub(crate) struct Surroundings {
    /// The query with the gates, and the key, as the projection gives them.
    pub projections: [ValueId; 2],
    pub heads: [usize; 2],
    pub head_size: usize,
    pub gains: [ValueId; 2],
    pub epsilon: f32,
    /// The checked positions, the cosines and the sines.
    pub tables: [ValueId; 3],
    pub sections: Sections,
}

/// The attention node with its surroundings inside, if it is of a form that can take them.
pub(crate) fn absorb<'a>(graph: &Graph<'_>, node: &Node<'a>, around: &Surroundings) -> Option<Node<'a>> {
    let settings = Settings::of(graph, node).ok().filter(|_| node.is(INTERNAL_DOMAIN, "Attention"))?;
    let angles: usize = around.sections.sizes.iter().sum();
    let plain = !(settings.rotary || settings.sliding_cache || general::is_needed(&settings))
        && node.input(slot::Q_GAIN).is_none();
    let suits = around.heads == [settings.heads, settings.kv_heads]
        && around.head_size.is_multiple_of(8)
        && around.head_size <= MOST_HEAD_SIZE
        && angles.is_multiple_of(8)
        && !around.sections.sizes.contains(&0);
    (plain && suits).then(|| {
        let mut fused = node.clone();
        fused.inputs.resize(node.inputs.len().max(slot::COUNT), None);
        let slots = [slot::QUERY, slot::KEY, slot::Q_GAIN, slot::K_GAIN, slot::POSITIONS, slot::COS, slot::SIN];
        for (slot, id) in slots.into_iter().zip([&around.projections[..], &around.gains, &around.tables].concat()) {
            fused.inputs[slot] = Some(id);
        }
        let fused = fused.with("do_rotary", Attribute::Int(1)).with("rotary_interleaved", Attribute::Int(0));
        around.sections.write(fused.with("qk_norm_epsilon", Attribute::Float(around.epsilon)))
    })
}

/// The sections of a node that is gated.
pub(super) fn read(node: &Node<'_>, attributes: &Attributes<'_, '_>) -> Result<Option<Sections>> {
    let gated = node.domain == INTERNAL_DOMAIN && node.attributes.contains_key(Sections::SIZES);
    gated.then(|| Sections::read(attributes)).transpose()
}

/// The positions as the model gave them, if they suit a step of this batch and these tokens.
pub(super) fn positions(planner: &Planner<'_>, [batch, tokens]: [usize; 2]) -> Result<Tensor> {
    let given = planner.input(slot::POSITIONS)?.permuted(&[2, 0, 1]);
    ensure!(given.shape == [3, batch, tokens], "position_ids are {:?}, not [3, {batch}, {tokens}]", given.shape);
    Ok(given)
}

/// Applies the gates to the output, in place.
pub(super) fn apply_gates(planner: &mut Planner<'_>, problem: &Problem) -> Result<()> {
    let (Settings { dtype, heads, .. }, size) = (problem.settings, problem.head_size);
    let y = Tensor::new(dtype, &[problem.batch * problem.tokens, heads, size], problem.y);
    let (queries, stride) = problem.projections[0];
    let gates = Tensor { place: Some(queries.advanced(dtype, size)), strides: vec![stride, 2 * size, 1], ..y.clone() };
    planner.launch(Walk::new("OutputGate", &y, &[y.clone(), gates])?.call());
    Ok(())
}
