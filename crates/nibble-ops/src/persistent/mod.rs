//! The one-kernel step, `kernels/persistent/step.cu`. An operator offers a [`Phase`] beside its launches, and a [`Run`]
//! of those becomes one launch.

mod run;

use nibble_device::KernelSpec;

pub use self::run::{Merged, Run};
use crate::{Buffer, Call, Place};

/// The most tokens in such a step.
pub(crate) const MOST_TOKENS: usize = 8;

/// The token count that the kernel is compiled for.
pub(crate) fn token_class(tokens: usize) -> usize {
    if tokens == 1 { 1 } else { tokens.next_power_of_two().max(4) }
}

const SOURCE: &str = "persistent/step.cu";

/// Whether this is the call of the one-kernel step.
pub fn is_persistent(call: &Call) -> bool {
    call.kernel.source == SOURCE
}

/// What the last launches of a node would be in the one-kernel step, with the same bits.
#[derive(Clone, Debug, PartialEq)]
pub struct Phase {
    /// How many launches it stands for.
    pub replaces: usize,
    pub(crate) kind: Kind,
    /// Its entry in the kernel's table. Of `kernel` only the compile-time parameters count.
    pub(crate) record: Call,
    pub(crate) tokens: usize,
    /// What it waits for. That must be the result of the phase before, unless it is the first.
    pub(crate) input: Rows,
    /// Another tensor that it can wait for.
    pub(crate) residual: Option<Buffer>,
    pub(crate) result: Rows,
    /// The record and the result of a narrow product beside this one.
    pub(crate) narrow: Option<(Call, Rows)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// With the units in its longest slice of K, whether it takes those at once, and the kernel's name for its gate.
    Product {
        widest: usize,
        is_whole: bool,
        gate: Option<&'static str>,
    },
    /// With its scratch for partial results, and the bytes of that; and all that decides how its work is dealt.
    Attention {
        partials: Option<(Buffer, usize)>,
        lengths: [Option<Place>; 2],
        sizes: [usize; 3],
    },
    Delta,
}

/// A row of 16-bit values for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rows {
    pub place: Place,
    pub width: usize,
}

impl Phase {
    /// An empty record, for a phase that needs this kernel's parameters.
    pub(crate) fn record(parameters: KernelSpec) -> Call {
        Call::new(parameters, [1; 3], 0)
    }

    pub fn is_product(&self) -> bool {
        matches!(self.kind, Kind::Product { .. })
    }

    /// Its entries in the kernel's table, each with its result.
    fn records(&self) -> impl Iterator<Item = (&Call, Rows)> {
        self.narrow.iter().map(|(record, result)| (record, *result)).chain([(&self.record, self.result)])
    }

    fn result(&self) -> Buffer {
        self.result.place.buffer
    }

    fn gives(&self, buffer: Buffer) -> bool {
        self.records().any(|(_, result)| result.place.buffer == buffer)
    }

    /// Every buffer that it names, and whether it writes that.
    fn buffers(&self) -> impl Iterator<Item = (Buffer, bool)> {
        self.records().flat_map(|(record, _)| record.buffers())
    }
}
