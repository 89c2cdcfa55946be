//! About how long a decode step takes on an H100.
//!
//! These are first guesses. The number of drafts rests on measured times, as soon as there are any (`paged/pace.rs`).

use crate::model::{Model, State};

const BYTES_A_MICROSECOND: f64 = 3e6;
/// What a layer's launches take beyond reading its weights. It fits Qwen3-0.6B and Qwen3-8B.
const LAYER_MICROSECONDS: f64 = 13.0;
/// Qwen3-8B takes 1.15, 1.27, 1.34, 1.6 and 3.4 times as long for 2, 4, 8, 32 and 128 tokens as for one: this much
/// more for each doubling, and once the arithmetic binds, as much again as for one for every 64 tokens.
const COST_OF_DOUBLING: f64 = 0.12;
const TOKENS_BOUND_BY_MEMORY: f64 = 32.0;
const TOKENS_A_READ: f64 = 64.0;

/// What a step takes on top of [`microseconds`] to read the caches and states of sequences of this mean length.
pub(super) fn for_states(model: &Model, sequences: usize, length: usize) -> f64 {
    model.signature.state_bytes_read(sequences, length) as f64 / BYTES_A_MICROSECOND
}

pub(super) fn microseconds(model: &Model, tokens: usize) -> f64 {
    let (count, layers) = (tokens as f64, State::layers(&model.signature.states) as f64);
    let one = model.streamed_bytes as f64 / BYTES_A_MICROSECOND + layers * LAYER_MICROSECONDS;
    let factor = 1.0 + COST_OF_DOUBLING * count.log2() + (count - TOKENS_BOUND_BY_MEMORY).max(0.0) / TOKENS_A_READ;
    // The further experts that the other tokens choose, if they do so at random.
    let further = model.routers.iter().map(|router| {
        let (experts, winners) = (router.experts as f64, router.winners as f64);
        (experts * (1.0 - (1.0 - winners / experts).powf(count)) - winners) * router.expert_bytes as f64
    });
    one * factor + further.sum::<f64>() / BYTES_A_MICROSECOND
}
