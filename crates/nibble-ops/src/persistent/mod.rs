//! The one-kernel step, `kernels/persistent/step.cu`. An operator offers a [`Phase`] beside its launches, and a [`Run`]
//! of those becomes one launch.

mod record;
mod run;

use nibble_device::KernelSpec;

pub(crate) use self::record::{Dealing, Form, ProductRecord};
pub use self::run::{Merged, Run};
use crate::linear::{Layout, MOST_SLICES, Packed};
use crate::params::offsets;
use crate::{Arg, Buffer, Call, Field, Place};

/// The most tokens in such a step.
pub(crate) const MOST_TOKENS: usize = 8;

/// The units of x that a warp holds at once, unless a norm needs more.
pub(crate) const USUAL_SPAN_UNITS: usize = 4;

/// The token count that the kernel is compiled for.
pub(crate) fn token_class(tokens: usize) -> usize {
    if tokens == 1 { 1 } else { tokens.next_power_of_two().max(4) }
}

/// The units of x that a warp can hold at once in a kernel with this format. More would leave too few registers, or too
/// few slots in the ring.
fn most_span_units(layout: Layout, tokens: usize) -> usize {
    match (layout.bits, tokens) {
        (8, _) => 4,
        (_, 5..) => 5,
        _ => 6,
    }
}

/// The units in the longest slice of K, or `None` if no phase takes such a product. A norm and a dense matrix need a
/// warp's whole slice of x at once.
pub(crate) fn widest_slice(weights: &Packed, tokens: usize, is_whole: bool) -> Option<usize> {
    let widest = weights.units().div_ceil(MOST_SLICES);
    let is_served = tokens <= MOST_TOKENS
        && weights.k.is_multiple_of(8)
        && weights.units() <= u16::MAX.into()
        && (!is_whole || widest <= most_span_units(weights.layout, tokens));
    is_served.then_some(widest)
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
    /// The record and the result of a product that comes first: a narrow one, or the experts' up projection.
    pub(crate) lead: Option<(Call, Rows)>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    /// With the units in its longest slice of K, whether it takes those at once, and the kernel's name for its gate.
    Product {
        /// Dense only for a router.
        layout: Layout,
        widest: usize,
        is_whole: bool,
        gate: Option<&'static str>,
        /// Where its launches have x after any norm.
        normalized: Option<Place>,
        /// What it does not write as its launches do, so that only experts right after it may read that.
        for_experts: [Option<Buffer>; 2],
    },
    /// Two products. `widest` is that of the first, which takes its slices at once.
    Experts {
        layout: Layout,
        widest: usize,
        routing: Box<Routing>,
    },
    /// With its scratch for partial results, and the bytes of that; and all that decides how its work is dealt.
    Attention {
        partials: Option<(Buffer, usize)>,
        lengths: [Option<Place>; 2],
        sizes: [usize; 3],
    },
    Delta,
}

/// The experts' `Routing` of `kernels/persistent/experts.cuh`, and their x.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Routing {
    pub record: Call,
    pub x: Place,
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

    /// How many of its last launches the profile times as phases.
    pub fn timed(&self) -> usize {
        1 + usize::from(self.routing().is_some())
    }

    /// Whether it is a mixer that differs from `old` at most in its record's numbers, such as a cache's rows.
    pub fn is_renumbered(&self, old: &Self) -> bool {
        let is_alike = |(new, old): (&Field, &Field)| {
            new.arg == old.arg || matches!((&new.arg, &old.arg), (Arg::I32(_), Arg::I32(_)))
        };
        let Self { replaces, kind, record, tokens, input, residual, result, lead } = self;
        self.is_mixer()
            && (replaces, kind, tokens, input, residual, result, lead)
                == (&old.replaces, &old.kind, &old.tokens, &old.input, &old.residual, &old.result, &old.lead)
            && (&record.kernel, record.args.len()) == (&old.record.kernel, old.record.args.len())
            && record.args.iter().zip(&old.record.args).all(is_alike)
    }

    /// Turns the `bytes` of the record of such an `old` phase into those of this one's.
    pub fn renumber(&self, old: &Self, bytes: &mut [u8]) {
        for ((new, old), at) in self.record.args.iter().zip(&old.record.args).zip(offsets(&self.record.args)) {
            if let Arg::I32(number) = new.arg
                && new.arg != old.arg
            {
                bytes[at..at + 4].copy_from_slice(&number.to_le_bytes());
            }
        }
    }

    fn is_mixer(&self) -> bool {
        matches!(self.kind, Kind::Attention { .. } | Kind::Delta)
    }

    fn is_dense_router(&self) -> bool {
        matches!(self.kind, Kind::Product { layout, .. } if layout.is_dense())
    }

    /// The format of the weights that it takes from the ring.
    fn layout(&self) -> Option<Layout> {
        let (Kind::Product { layout, .. } | Kind::Experts { layout, .. }) = self.kind else { return None };
        Some(layout).filter(|layout| !layout.is_dense())
    }

    /// The units of x that a warp should hold at once.
    fn span_units(&self) -> usize {
        match self.kind {
            Kind::Product { widest, is_whole: false, .. } => widest.min(USUAL_SPAN_UNITS),
            Kind::Product { widest, .. } | Kind::Experts { widest, .. } => widest,
            _ => 0,
        }
    }

    fn routing(&self) -> Option<&Routing> {
        if let Kind::Experts { routing, .. } = &self.kind { Some(routing) } else { None }
    }

    fn for_experts(&self) -> impl Iterator<Item = Buffer> {
        let buffers = if let Kind::Product { for_experts, .. } = self.kind { for_experts } else { [None; 2] };
        buffers.into_iter().flatten()
    }

    /// Its entries in the kernel's list of its kind, each with its result.
    fn records(&self) -> impl Iterator<Item = (&Call, Rows)> {
        self.lead.iter().map(|(record, result)| (record, *result)).chain([(&self.record, self.result)])
    }

    /// All that it has in the table.
    fn entries(&self) -> impl Iterator<Item = &Call> {
        self.records().map(|(record, _)| record).chain(self.routing().map(|routing| &routing.record))
    }

    fn result(&self) -> Buffer {
        self.result.place.buffer
    }

    fn gives(&self, buffer: Buffer) -> bool {
        self.records().any(|(_, result)| result.place.buffer == buffer)
    }

    /// Every buffer that it names, and whether it writes that.
    fn buffers(&self) -> impl Iterator<Item = (Buffer, bool)> {
        self.entries().flat_map(Call::buffers).chain(self.for_experts().map(|buffer| (buffer, true)))
    }
}
