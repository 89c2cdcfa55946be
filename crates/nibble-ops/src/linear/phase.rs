//! A product as a phase of the one-kernel step.

use super::{Gain, Product};
use crate::persistent::{Dealing, Form, Kind, MOST_TOKENS, Phase, ProductRecord, Rows, widest_slice};
use crate::{Call, Target};

impl Product {
    /// `None` where the kernel has no such form. Dense weights must be a router's.
    ///
    /// A `narrow` product goes to the blocks after the first `blocks`.
    pub(super) fn phase(
        &self,
        target: &Target,
        gain: Option<Gain>,
        narrow: Option<&Product>,
        blocks: usize,
        replaces: usize,
    ) -> Option<Phase> {
        let (layout, is_dense) = (self.weights.layout, self.weights.layout.is_dense());
        let is_whole = gain.is_some() || narrow.is_some() || is_dense;
        let widest = widest_slice(&self.weights, self.tokens, is_whole)?;
        // A phase keeps its normalised x to itself, and writes whole pairs. Only a router may need more.
        let odd_result = (self.width % 2 == 1).then_some(self.y.buffer);
        let for_experts = [self.normalized.map(|place| place.buffer), odd_result];
        let can_route = self.tokens == 1 && self.gate.is_none() && self.residual.is_none();
        if self.x_stride * MOST_TOKENS >= i32::MAX as usize || for_experts != [None; 2] && !can_route {
            return None;
        }
        if is_dense && (!can_route || narrow.is_some()) {
            return None;
        }
        let form = match self.gate {
            Some(_) => Form::Gated,
            None if is_dense => Form::DenseRouter,
            None => Form::Plain,
        };
        let others = Dealing { first_block: blocks, downwards: false, blocks: target.multiprocessors - blocks };
        let rows = |product: &Product| Rows { place: product.y, width: product.width };
        Some(Phase {
            replaces,
            kind: Kind::Product {
                layout,
                widest,
                is_whole,
                gate: self.gate.map(|_| self.gate_name()),
                normalized: if gain.is_some() { self.normalized } else { Some(self.x) },
                for_experts,
            },
            record: self.record(form, gain, Dealing::to_first(blocks, form)),
            tokens: self.tokens,
            input: Rows { place: self.x, width: self.weights.k },
            residual: self.residual.map(|(place, _)| place.buffer),
            result: rows(self),
            lead: narrow.map(|narrow| {
                let beside = Product { x: self.x, x_stride: self.x_stride, ..*narrow };
                (beside.record(Form::Narrow, gain, others), rows(narrow))
            }),
        })
    }

    fn record(&self, form: Form, gain: Option<Gain>, dealing: Dealing) -> Call {
        let Self { weights, bias, residual, y, .. } = *self;
        let (k, tiles, x) = (weights.k, weights.tiles(), Some((self.x, self.x_stride)));
        let (weights, width) = (Some(weights.place()), self.width.next_multiple_of(2));
        ProductRecord {
            form,
            k,
            tiles,
            dealing,
            early_tiles: 0,
            front: [0; 2],
            x,
            gain,
            weights,
            bias,
            residual,
            y,
            width,
        }
        .call()
    }
}
