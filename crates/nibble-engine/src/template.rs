//! A call with its kernel resolved and its `Params` laid out, so that binding only fills in addresses.

use std::sync::Arc;

use anyhow::{Result, ensure};
use nibble_device::{Kernel, Launch, TensorMap};
use nibble_ops::{Arg, Buffer, Call, Field, Params, Place, Target};
use smallvec::SmallVec;

use crate::faults::Faults;
use crate::kernels::NameId;
use crate::model::ModelNode;

const MAX_GRID: [usize; 3] = [i32::MAX as usize, 65535, 65535];

/// In here [`Buffer::Fault`] and [`Buffer::Counters`] have become a [`Buffer::Constant`] with their address.
#[derive(Clone, Debug)]
pub(crate) struct Template {
    /// Complete but for `overlap` and the `holes`.
    pub launch: Launch,
    pub holes: SmallVec<[Hole; 6]>,
    pub written: SmallVec<[Buffer; 3]>,
    pub early_reads: Vec<Buffer>,
    pub releases_after_wait: bool,
    pub unless_same: Option<(Place, Place)>,
    pub name: NameId,
    pub traffic: usize,
    /// Of the one-kernel step.
    pub phases: Option<Arc<[PhaseOrigin]>>,
}

/// What statistics and profiles say about a phase: its node, and the kernel whose work it does.
#[derive(Clone, Debug)]
pub(crate) struct PhaseOrigin {
    pub node: usize,
    pub name: NameId,
    pub traffic: usize,
    /// Where its node's record lies in the kernel's parameters.
    pub record_at: usize,
}

/// A field of `Params` that binding fills in.
#[derive(Clone, Debug)]
pub(crate) struct Hole {
    /// The field's offset.
    pub at: usize,
    pub place: Place,
    pub align: usize,
    /// Without one, the field is a pointer.
    pub map: Option<Box<TensorMap>>,
}

impl Template {
    pub fn new(
        call: Call,
        (kernel, name): (Kernel, NameId),
        node: &ModelNode,
        target: &Target,
        faults: &Faults,
    ) -> Result<Self> {
        let Call {
            kernel: spec,
            grid,
            threads,
            least_shared_bytes: shared_bytes,
            args,
            early_reads,
            releases_after_wait,
            unless_same,
            traffic,
            ..
        } = call;
        ensure!(
            grid.iter().zip(MAX_GRID).all(|(&size, most)| size <= most),
            "the input is too large: {} would need a grid of {grid:?}, and the limit is {MAX_GRID:?}",
            spec.name
        );
        ensure!(
            shared_bytes <= target.shared_per_block,
            "{} would need {shared_bytes} bytes of shared memory, and the limit is {}",
            spec.name,
            target.shared_per_block
        );
        let (record, counters) = (faults.record(), faults.counters());
        let resolve = |buffer| match buffer {
            Buffer::Fault => Buffer::Constant(record),
            Buffer::Counters => Buffer::Constant(counters),
            other => other,
        };
        let locate = |place: Place| Place { buffer: resolve(place.buffer), ..place };

        let (mut params, mut holes, mut written) = (Params::default(), SmallVec::new(), SmallVec::new());
        for Field { arg, .. } in args {
            let at = params.push(&arg);
            match arg {
                Arg::Pointer { place: Some(place), written: is_written, align } => {
                    let place = locate(place);
                    written.extend(is_written.then_some(place.buffer));
                    match place {
                        // A misaligned one is left for binding to report.
                        Place { buffer: Buffer::Constant(base), offset }
                            if (base + offset as u64).is_multiple_of(align as u64) =>
                        {
                            params.set_word(at, base + offset as u64);
                        }
                        _ => holes.push(Hole { at, place, align, map: None }),
                    }
                }
                Arg::TensorMap { place, map } => {
                    holes.push(Hole { at, place: locate(place), align: 16, map: Some(map) })
                }
                Arg::Check { message } => {
                    params.set_word(at, record);
                    params.set_word(at + 8, faults.number(&node.label, message) as u64);
                    written.push(Buffer::Constant(record));
                }
                _ => {}
            }
        }
        let (grid, threads, shared_bytes) = (grid.map(|size| size as u32), threads as u32, shared_bytes as u32);
        Ok(Self {
            launch: Launch { kernel, grid, threads, shared_bytes, overlap: false, params: params.finish() },
            holes,
            written,
            early_reads: early_reads.into_iter().map(resolve).collect(),
            releases_after_wait,
            unless_same: unless_same.map(|(a, b)| (locate(a), locate(b))),
            name,
            traffic,
            phases: None,
        })
    }

    pub fn calls_library(&self) -> bool {
        self.launch.kernel.library_index().is_some()
    }

    /// Every buffer that must be alive while the launch runs, weights apart.
    pub fn buffers(&self) -> impl Iterator<Item = Buffer> {
        let compared = self.unless_same.iter().flat_map(|(a, b)| [a.buffer, b.buffer]);
        let named = self.holes.iter().map(|hole| hole.place.buffer).chain(self.early_reads.iter().copied());
        named.chain(compared).filter(|buffer| !matches!(buffer, Buffer::Constant(_)))
    }
}
