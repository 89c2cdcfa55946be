//! Consecutive phases that one launch can take, and that launch.

use std::cell::Cell;

use nibble_device::KernelSpec;
use nibble_device::table::MAX_PARAMS;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Kind, Phase, ProductRecord, Rows, SOURCE, most_span_units, token_class};
use crate::linear::Layout;
use crate::params::offsets;
use crate::{Arg, Buffer, Call, Field, Place, Target};

/// Eight warps of workers, and four that help them.
const THREADS: usize = 384;
const ALIGNMENT: usize = 256;
const OTHER_FORM: &str = "has another form than those before it";

/// It begins with a product, and every phase of another kind follows one.
#[derive(Default)]
pub struct Run<'a> {
    phases: Vec<&'a Phase>,
    named: FxHashSet<Buffer>,
    written: FxHashSet<Buffer>,
    table_bytes: usize,
    formats: Formats,
}

/// The weight formats of a kernel's products and of its experts, and the span of x that both work with.
#[derive(Clone, Copy, Default)]
struct Formats {
    layouts: [Option<Layout>; 2],
    span_units: usize,
}

impl Formats {
    /// `None` if no kernel has room for that phase's too.
    fn with(mut self, phase: &Phase) -> Option<Self> {
        let known = &mut self.layouts[usize::from(!phase.is_product())];
        let agrees = phase.layout().is_none_or(|own| *known.get_or_insert(own) == own);
        self.span_units = self.span_units.max(phase.span_units());
        let fits = |&layout| self.span_units <= most_span_units(layout, phase.tokens);
        (agrees && self.layouts.iter().flatten().all(fits)).then_some(self)
    }

    fn define(self, kernel: KernelSpec) -> KernelSpec {
        let [products, experts] = self.layouts;
        let kernel = products.or(experts).expect("a dense router has its experts").define(kernel);
        experts
            .into_iter()
            .fold(kernel.with("SPAN_UNITS", self.span_units), |kernel, own| own.define_for_experts(kernel))
    }
}

/// What takes the place of a run's launches.
pub struct Merged {
    pub calls: [Call; 2],
    /// Of the scratch that they were given.
    pub scratch_bytes: usize,
    /// For each phase, where its record lies in the parameters of the second call.
    pub records_at: Vec<usize>,
}

impl<'a> Run<'a> {
    pub fn phases(&self) -> &[&'a Phase] {
        &self.phases
    }

    /// Appends a phase, or says why it cannot follow.
    pub fn push(&mut self, phase: &'a Phase) -> Result<(), &'static str> {
        match self.phases.last() {
            None if !phase.is_product() => return Err("follows no product"),
            None => {}
            Some(last) => self.check(last, phase)?,
        }
        self.formats = self.formats.with(phase).ok_or(OTHER_FORM)?;
        self.table_bytes += record_bytes(phase);
        for (buffer, written) in phase.buffers().filter(|(buffer, _)| is_tensor(*buffer)) {
            self.named.insert(buffer);
            self.written.extend(written.then_some(buffer));
        }
        self.phases.push(phase);
        Ok(())
    }

    fn check(&self, last: &Phase, phase: &Phase) -> Result<(), &'static str> {
        /// Room for the table's head, and for a mixer and a product, or for experts, that may have to follow.
        const SPARE_BYTES: usize = 1024;
        let follows = match phase.kind {
            Kind::Product { .. } => phase.input == last.result,
            _ => last.is_product() && phase.input.place.buffer == last.result(),
        };
        let has_x = |x| matches!(last.kind, Kind::Product { normalized, .. } if normalized == Some(x));
        if phase.routing().is_some_and(|routing| !has_x(routing.x)) {
            return Err("does not have the input of its router");
        }
        if last.is_dense_router() && phase.routing().is_none() {
            return Err("follows a product with dense weights");
        }
        if !follows || phase.tokens != last.tokens {
            return Err("does not take the result of the node before it");
        }
        let can_wait = |buffer| {
            last.gives(buffer) && (buffer == last.result() || phase.kind == Kind::Delta)
                || phase.residual == Some(buffer) && self.phases.iter().rev().any(|other| other.result() == buffer)
        };
        if phase.buffers().any(|(buffer, _)| self.written.contains(&buffer) && !can_wait(buffer)) {
            return Err("needs more than its input from the nodes before it");
        }
        let alike = self.phases.iter().rev().find(|other| discriminant(other) == discriminant(phase));
        let gates = || self.phases.iter().rev().filter_map(|other| gate(other));
        let routings = || self.phases.iter().rev().filter_map(|other| other.routing());
        if alike.is_some_and(|other| other.record.kernel != phase.record.kernel)
            || phase
                .routing()
                .zip(routings().next())
                .is_some_and(|(own, other)| own.record.kernel != other.record.kernel)
            || gate(phase).zip(gates().next()).is_some_and(|(own, other)| own != other)
        {
            return Err(OTHER_FORM);
        }
        let is_full = self.table_bytes + SPARE_BYTES > MAX_PARAMS && !last.is_mixer() && phase.is_product();
        if is_full { Err("does not fit the kernel's table") } else { Ok(()) }
    }

    /// Whether a launch that comes after the phases so far could as well come before them.
    pub fn allows_ahead(
        &self,
        mut named: impl Iterator<Item = Buffer>,
        mut written: impl Iterator<Item = Buffer>,
    ) -> bool {
        !named.any(|buffer| self.written.contains(&buffer)) && !written.any(|buffer| self.named.contains(&buffer))
    }

    /// Drops the last phases, until each mixer and each router has its reader in the run, and nothing that only such a
    /// reader can have `outlives` the run, given by its length. No phase may be left.
    pub fn close(&mut self, outlives: impl Fn(Buffer, usize) -> bool) {
        let is_misfit = |phases: &[&Phase], index: usize| {
            let (phase, next) = (phases[index], phases.get(index + 1));
            let has_experts = next.is_some_and(|next| next.routing().is_some());
            phase.is_mixer() && (next.is_none() || outlives(phase.result(), phases.len()))
                || phase.is_dense_router() && !has_experts
                || phase.for_experts().any(|buffer| !has_experts || outlives(buffer, phases.len()))
        };
        while let Some(index) = (0..self.phases.len()).find(|&index| is_misfit(&self.phases, index)) {
            self.phases.truncate(index);
        }
    }

    /// The launches of a closed run. All that its phases hand to one another lies in `scratch`.
    pub fn merge(&self, target: &Target, scratch: Buffer, outlives: impl Fn(Buffer) -> bool) -> Merged {
        let (mut moved, mut exchange_bytes) = (FxHashMap::default(), 0);
        let last_result = self.phases.last().map(|phase| phase.result);
        let results = self.phases.iter().flat_map(|phase| phase.records()).map(|(_, result)| result);
        for result in results.filter(|&result| Some(result) != last_result) {
            moved.insert(result.place.buffer, exchange_bytes);
            exchange_bytes += (self.phases[0].tokens * result.width * 2).next_multiple_of(ALIGNMENT);
        }
        // One layer's partial results have been merged before the next one's are written.
        let mut scratch_bytes = exchange_bytes;
        for phase in &self.phases {
            if let Kind::Attention { partials: Some((buffer, bytes)), .. } = phase.kind {
                moved.insert(buffer, exchange_bytes);
                scratch_bytes = scratch_bytes.max(exchange_bytes + bytes);
            }
        }
        let relocate = |arg: &Arg| match *arg {
            Arg::Pointer { place: Some(Place { buffer, offset }), written, align } if moved.contains_key(&buffer) => {
                let place = Some(Place { buffer: scratch, offset: moved[&buffer] + offset });
                Arg::Pointer { place, written, align }
            }
            _ => arg.clone(),
        };

        let (exchange, dealing) = (Place::from(scratch), Cell::new(None));
        let mut step = Call::new(self.kernel(target), [target.multiprocessors, 1, 1], THREADS)
            .writes("stamps", None)
            .nested("exchange", |call| {
                call.writes_vectors("begin", exchange).long("bytes", exchange_bytes).check("timed_out", TIMED_OUT)
            })
            .int("tokens", self.phases[0].tokens);
        step.args.reserve(self.phases.iter().flat_map(|phase| phase.entries()).map(|entry| entry.args.len() + 2).sum());
        // By phase: the first field of its last record.
        let first_fields = vec![Cell::new(0); self.phases.len()];
        for (kind, first_name) in ["products[0]", "attentions[0]", "deltas[0]"].into_iter().enumerate() {
            let of_kind = self.phases.iter().enumerate().filter(|(_, phase)| discriminant(phase) == kind);
            let records = of_kind.flat_map(|(index, phase)| phase.records().map(move |record| (index, phase, record)));
            step = step.array(first_name, records, |call, name, (index, phase, (record, Rows { place, .. }))| {
                first_fields[index].set(call.args.len());
                let is_lead = place != phase.result.place;
                let next = self.phases.get(index + 1).filter(|_| !is_lead);
                let is_copied = moved.contains_key(&place.buffer) && outlives(place.buffer);
                // Some fields depend on the record's neighbours.
                let complete = |field: &Field| match (field.name, &phase.kind) {
                    (name, Kind::Experts { .. }) if is_lead && ProductRecord::INPUT_FIELDS.contains(&name) => {
                        relocate(self.phases[index - 1].record.argument(name).expect("a router is a product"))
                    }
                    ("then", _) => Arg::I32(next.map_or(0, |next| discriminant(next) as i32)),
                    ("copy", _) => Arg::Pointer { place: is_copied.then_some(place), written: true, align: 16 },
                    ("as_before", &Kind::Attention { lengths, sizes, .. }) => {
                        Arg::I32((dealing.replace(Some((lengths, sizes))) == Some((lengths, sizes))).into())
                    }
                    _ => relocate(&field.arg),
                };
                call.with_struct(name, record.args.iter().map(|field| Field { arg: complete(field), ..*field }))
            });
        }
        step = step.array("routings[0]", self.routings(), |call, name, record| {
            call.with_struct(name, record.args.iter().map(|field| Field { arg: relocate(&field.arg), ..*field }))
        });
        let vectors = exchange_bytes / 16;
        let blocks = vectors.div_ceil(2048).min(2 * target.multiprocessors);
        let clear = Call::new(KernelSpec::new("persistent/clear.cu", "decode_step_clear"), [blocks, 1, 1], 512)
            .traffic(exchange_bytes)
            .writes_vectors("exchange", exchange)
            .int("vectors", vectors);
        let offsets: Vec<_> = offsets(&step.args).collect();
        let records_at = first_fields.iter().map(|field| offsets[field.get()]).collect();
        Merged { calls: [clear, step], scratch_bytes, records_at }
    }

    fn routings(&self) -> impl Iterator<Item = &Call> {
        self.phases.iter().filter_map(|phase| Some(&phase.routing()?.record))
    }

    fn kernel(&self, target: &Target) -> KernelSpec {
        // Closing the run may have dropped some.
        let formats = self.phases.iter().try_fold(Formats::default(), |formats, phase| formats.with(phase));
        let has_dense = |phase: &&Phase| phase.is_dense_router() || phase.is_product() && phase.lead.is_some();
        let mut kernel = formats
            .expect("each phase was checked")
            .define(KernelSpec::new(SOURCE, "decode_step_pf"))
            .with("TOKENS", token_class(self.phases[0].tokens))
            .with("ACTIVATION", self.phases.iter().find_map(|phase| gate(phase)).unwrap_or("kSilu"))
            .with("HAS_DENSE", self.phases.iter().any(has_dense))
            .with("SHARED_BYTES", target.shared_per_block);
        for (kind, count) in ["PRODUCTS", "ATTENTIONS", "DELTAS"].into_iter().enumerate() {
            let mut of_kind = self.phases.iter().filter(|phase| discriminant(phase) == kind).peekable();
            // A mixer has the products' ELEMENT, since it takes their results.
            let own = of_kind.peek().into_iter().flat_map(|phase| &phase.record.kernel.defines);
            kernel.defines.extend(own.filter(|(name, _)| *name != "ELEMENT").cloned());
            kernel = kernel.with(count, of_kind.flat_map(|phase| phase.records()).count());
        }
        match self.routings().next() {
            Some(record) => kernel.defines.extend(record.kernel.defines.clone()),
            None => kernel = kernel.with("FRONT_UNITS", 0),
        }
        kernel.with("ROUTINGS", self.routings().count())
    }
}

const TIMED_OUT: &str = "block {value} of the one-kernel step has waited for the others in vain; the option \
    persistent=0 runs without that kernel";

/// The number of its `Mixer` in `kernels/persistent/record.cuh`, which is 0 for products.
fn discriminant(phase: &Phase) -> usize {
    match phase.kind {
        Kind::Product { .. } | Kind::Experts { .. } => 0,
        Kind::Attention { .. } => 1,
        Kind::Delta => 2,
    }
}

fn gate(phase: &Phase) -> Option<&'static str> {
    if let Kind::Product { gate, .. } = phase.kind { gate } else { None }
}

fn is_tensor(buffer: Buffer) -> bool {
    matches!(buffer, Buffer::Value(_) | Buffer::Scratch { .. })
}

fn record_bytes(phase: &Phase) -> usize {
    phase.entries().filter_map(|record| offsets(&record.args).last()).map(|end| end.next_multiple_of(8)).sum()
}
