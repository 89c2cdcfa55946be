//! The experts of a single token in the one-kernel step: `kernels/persistent/experts.cuh`.

use nibble_device::KernelSpec;

use super::Step;
use super::front::Front;
use super::pack::PackedMlp;
use crate::linear::{MOST_SLICES, Packed};
use crate::persistent::{Dealing, Form, Kind, Phase, ProductRecord, Routing, Rows, widest_slice};
use crate::{Place, Target};

/// A finisher holds each slot's constants in registers.
const MOST_SLOTS: usize = 16;
/// The sums of all slots' slices wait in shared memory until they are mixed.
const MOST_DOWN_SLICES: usize = 6 * MOST_SLICES;

/// `None` where the kernel has no such form. The launches that it replaces pass on `inner`, and cut the K of their
/// projections into `slices`.
pub(super) fn phase(target: &Target, mlp: &PackedMlp, step: &Step, inner: Place, slices: [usize; 2]) -> Option<Phase> {
    let (router, up, down) = (&step.router, &mlp.up.matrix, &mlp.down.matrix);
    let (widest, scores, slots) = (widest_slice(up, 1, true)?, router.scores_alone()?, router.slots());
    let is_served = up.layout == down.layout
        && !up.layout.is_dense()
        && slices[0] == MOST_SLICES
        && slots <= MOST_SLOTS
        && slots * slices[1] <= MOST_DOWN_SLICES
        // The kernel's offsets into the down projection have 32 bits.
        && u32::try_from(mlp.down.experts * down.bytes()).is_ok();
    if !is_served {
        return None;
    }
    let blocks = target.multiprocessors;
    let record = |form, matrix: &Packed, tiles, Rows { place: y, width }| {
        let (k, dealing) = (matrix.k, Dealing::to_first(blocks, form));
        let (x, gain, weights, bias, residual) = (None, None, None, None, None);
        let (early_tiles, front) = (0, [0; 2]);
        ProductRecord { form, k, tiles, dealing, early_tiles, front, x, gain, weights, bias, residual, y, width }
    };
    let (inner, result) =
        (Rows { place: inner, width: slots * step.inner }, Rows { place: step.y, width: step.hidden });
    let (x, residual) = (Some((inner.place, step.inner)), step.residual);
    // A block takes at most two tiles early.
    let is_early = router.has_shared() && up.tiles() <= 2 * blocks;
    let routed = slots - usize::from(is_early);
    let front = Front::choose(blocks, [up, down], [routed, slots], slices[1]);
    let parameters = mlp.up.epilogue.define(router.define(KernelSpec::new("", "")));
    let parameters = parameters.with("SLOTS", slots).with("DOWN_SLICES", slices[1]).with("FRONT_UNITS", front.units);
    let routing = router.append(Phase::record(parameters));
    let routing = Routing { record: mlp.down.append_as("down", mlp.up.append_as("up", routing)), x: step.x.0 };
    let early_tiles = if is_early { up.tiles() } else { 0 };
    let weights = is_early.then(|| Place { offset: router.experts() * up.bytes(), ..up.place() });
    let lead = ProductRecord {
        dealing: Dealing::to_first(front.blocks_for_rest, Form::ExpertsUp),
        early_tiles,
        front: [front.tiles / blocks, front.tiles % blocks],
        weights,
        ..record(Form::ExpertsUp, up, routed * up.tiles() - front.tiles, inner)
    };
    Some(Phase {
        replaces: 2,
        kind: Kind::Experts { layout: up.layout, widest, routing: Box::new(routing) },
        record: ProductRecord { x, residual, ..record(Form::ExpertsDown, down, down.tiles(), result) }.call(),
        tokens: 1,
        input: Rows { place: scores, width: router.experts() },
        residual: residual.map(|(place, _)| place.buffer),
        result,
        lead: Some((lead.call(), inner)),
    })
}
