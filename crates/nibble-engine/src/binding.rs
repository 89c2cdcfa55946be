//! Turns a plan and the caller's addresses into launches.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use nibble_device::{Address, Device, Launch, TensorMap};
use nibble_ops::{Buffer, Place};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::drafts::PlannedNode;
use crate::kernels::NameId;
use crate::layout::{Home, Layout};
use crate::model::Model;
use crate::overlap;
use crate::plan::Plan;
use crate::template::{PhaseOrigin, Template};

/// Where a step's memory is.
#[derive(Default, PartialEq)]
pub(crate) struct Addresses {
    /// The inputs, then the outputs.
    pub arguments: Vec<Address>,
    /// Their sizes.
    pub bytes: Vec<usize>,
    pub arena: Address,
    /// Stands for every empty buffer.
    pub nowhere: Address,
}

impl Addresses {
    pub fn clear(&mut self) {
        self.arguments.clear();
        self.bytes.clear();
    }

    /// Appends the next argument.
    pub fn push(&mut self, address: Address, bytes: usize) {
        self.arguments.push(if bytes == 0 { self.nowhere } else { address });
        self.bytes.push(bytes);
    }

    /// Whether an argument has its address in common with anything else.
    fn is_shared(&self, index: usize) -> bool {
        let address = self.arguments[index];
        address == self.nowhere || self.arguments.iter().filter(|&&other| other == address).count() > 1
    }

    /// Whether the template is launched at all.
    fn needs(&self, template: &Template, plan: &Plan) -> bool {
        template.unless_same.is_none_or(|(a, b)| self.at(a, &plan.layout) != self.at(b, &plan.layout))
    }

    pub fn at(&self, place: Place, layout: &Layout) -> Address {
        self.of(place.buffer, layout) + place.offset as u64
    }

    fn of(&self, buffer: Buffer, layout: &Layout) -> Address {
        if let Buffer::Constant(address) = buffer {
            return address;
        }
        match layout.home(buffer) {
            Home::Nowhere => self.nowhere,
            Home::Caller(index) => self.arguments[index],
            Home::Arena(offset) => self.arena + offset as u64,
        }
    }
}

/// What statistics and profiles say about a launch.
pub(crate) struct Origin {
    pub node: usize,
    pub name: NameId,
    pub traffic: usize,
    pub phases: Option<Arc<[PhaseOrigin]>>,
}

/// The launches of the last step. Their memory is reused, so binding again allocates little or nothing.
#[derive(Default)]
pub(crate) struct Binding {
    pub launches: Vec<Launch>,
    pub origins: Vec<Origin>,
    /// Rises by one whenever `launches` may have changed.
    pub version: u64,
    /// Why the one-kernel step is not among them.
    pub chain_reason: Option<Arc<str>>,
    /// The id and layout of the plan that `launches` are for; `None` after a failure.
    plan: Option<(u64, Arc<Layout>)>,
    /// That plan's nodes, each with the index of its first launch.
    nodes: Vec<(Arc<PlannedNode>, usize)>,
    addresses: Addresses,
    /// Whether this version is an amendment of the last, and the launches that it touched.
    is_amendment: bool,
    amended: Vec<usize>,
    // Working space.
    stale: Vec<usize>,
    by_address: Vec<usize>,
    in_flight: InFlight,
    maps: TensorMaps,
}

/// What is to be bound.
#[derive(Clone, Copy)]
pub(crate) struct Step<'a> {
    pub device: &'a dyn Device,
    pub model: &'a Model,
    pub plan: &'a Plan,
    pub addresses: &'a Addresses,
    pub overlaps: bool,
}

impl Binding {
    /// With more moved arguments than this, binding everything again is as quick as finding out what changed.
    const FEW_MOVES: usize = 8;

    pub fn update(&mut self, step: Step<'_>) -> Result<()> {
        if self.plan.as_ref().is_some_and(|(id, _)| *id == step.plan.id) && self.addresses == *step.addresses {
            return Ok(());
        }
        overlap::check(step, &mut self.by_address)?;
        // A run's phases have no order that could make an overlap harmless.
        let (id, merged) = (step.plan.id, step.plan.merged.as_ref().map(|plan| Step { plan, ..step }));
        let merged = merged.map_err(Arc::clone).and_then(|merged| {
            overlap::check(merged, &mut self.by_address).map(|()| merged).map_err(|_| "two tensors share memory".into())
        });
        self.chain_reason = merged.as_ref().err().cloned();
        let step = merged.unwrap_or(step);
        self.version += 1;
        let same_layout = self.plan.take().is_some_and(|(_, layout)| Arc::ptr_eq(&layout, &step.plan.layout));
        self.is_amendment = same_layout && self.find_stale(step) && self.amend(step)?;
        if !self.is_amendment {
            self.rebuild(step)?;
        } else if cfg!(debug_assertions) {
            let mut whole = Self::default();
            whole.rebuild(step)?;
            assert_eq!(self.launches, whole.launches, "an amendment must give what binding everything gives");
        }
        self.addresses.arguments.clone_from(&step.addresses.arguments);
        self.addresses.bytes.clone_from(&step.addresses.bytes);
        (self.addresses.arena, self.addresses.nowhere) = (step.addresses.arena, step.addresses.nowhere);
        self.plan = Some((id, step.plan.layout.clone()));
        Ok(())
    }

    /// If the last version had the same kernels and overlaps, and it is known which launches may differ: their indices.
    pub fn amended(&self) -> Option<&[usize]> {
        self.is_amendment.then_some(&self.amended)
    }

    fn rebuild(&mut self, step: Step<'_>) -> Result<()> {
        self.origins.clear();
        self.nodes.clear();
        for (node, planned) in step.plan.nodes.iter().enumerate() {
            self.nodes.push((planned.clone(), self.origins.len()));
            for template in planned.templates.iter().filter(|template| step.addresses.needs(template, step.plan)) {
                let index = self.origins.len();
                self.origins.push(Origin {
                    node,
                    name: template.name,
                    traffic: template.traffic,
                    phases: template.phases.clone(),
                });
                if index == self.launches.len() {
                    self.launches.push(template.launch.clone());
                }
                let base = |buffer| step.addresses.of(buffer, &step.plan.layout);
                // The library's kernels do not keep the rules of overlap.
                let follows_kernel = index > 0 && self.launches[index - 1].kernel.library_index().is_none();
                let waits = !follows_kernel || template.calls_library();
                self.launches[index].overlap = step.overlaps && self.in_flight.admit(waits, template, base);
                step.fill(&mut self.launches[index], node, template, &mut self.maps)?;
            }
        }
        self.launches.truncate(self.origins.len());
        Ok(())
    }

    /// Lists the nodes that were planned again or use an argument that moved. Gives up if overlaps might change.
    fn find_stale(&mut self, step: Step<'_>) -> bool {
        let (old, new) = (&self.addresses, step.addresses);
        self.stale.clear();
        let moved = (0..new.arguments.len()).filter(|&index| old.arguments[index] != new.arguments[index]);
        for (count, index) in moved.enumerate() {
            if count == Self::FEW_MOVES || old.is_shared(index) || new.is_shared(index) {
                return false;
            }
            self.stale.extend(step.plan.layout.uses[index].iter().map(|used| used.node));
        }
        let pairs = self.nodes.iter().zip(&step.plan.nodes).enumerate();
        self.stale.extend(pairs.filter(|(_, (old, new))| !Arc::ptr_eq(&old.0, new)).map(|(node, _)| node));
        self.stale.sort_unstable();
        self.stale.dedup();
        old.arena == new.arena
    }

    /// Binds the stale nodes again. Gives up, perhaps halfway, if kernels, overlaps or library calls might change.
    fn amend(&mut self, step: Step<'_>) -> Result<bool> {
        self.amended.clear();
        for &node in &self.stale {
            let ((bound, first), planned) = (&mut self.nodes[node], &step.plan.nodes[node]);
            let mut index = *first;
            // Plans with one layout have equally many templates in each node.
            for (old, new) in bound.templates.iter().zip(&planned.templates) {
                let needed = step.addresses.needs(new, step.plan);
                if needed != self.addresses.needs(old, step.plan)
                    || new.calls_library()
                    || (old.launch.kernel, &old.written, &old.early_reads)
                        != (new.launch.kernel, &new.written, &new.early_reads)
                {
                    return Ok(false);
                }
                if needed {
                    step.fill(&mut self.launches[index], node, new, &mut self.maps)?;
                    self.origins[index].traffic = new.traffic;
                    self.origins[index].phases.clone_from(&new.phases);
                    self.amended.push(index);
                    index += 1;
                }
            }
            *bound = planned.clone();
        }
        Ok(true)
    }
}

impl Step<'_> {
    /// Sets everything but `overlap`.
    fn fill(self, launch: &mut Launch, node: usize, template: &Template, maps: &mut TensorMaps) -> Result<()> {
        let (overlap, label) = (launch.overlap, &self.model.nodes[node].label);
        copy_launch(launch, &template.launch);
        launch.overlap = overlap;
        for hole in &template.holes {
            let (address, field) = (self.addresses.at(hole.place, &self.plan.layout), &mut launch.params[hole.at..]);
            if address & (hole.align as u64 - 1) != 0 {
                let tensor = describe(self.model, self.plan, hole.place.buffer);
                bail!("{label}: {tensor} must be aligned to {} bytes, but is at {address:#x}", hole.align);
            }
            match &hole.map {
                None => field[..8].copy_from_slice(&address.to_le_bytes()),
                Some(map) => {
                    let encoded = maps.encode(self.device, address, map).with_context(|| label.clone())?;
                    field[..128].copy_from_slice(&encoded);
                }
            }
        }
        Ok(())
    }
}

/// As `clone_from`, keeping the memory of `to`.
pub(crate) fn copy_launch(to: &mut Launch, from: &Launch) {
    let mut params = std::mem::take(&mut to.params);
    params.clone_from(&from.params);
    *to = Launch { params, ..*from };
}

fn describe(model: &Model, plan: &Plan, buffer: Buffer) -> String {
    match (!matches!(buffer, Buffer::Constant(_))).then(|| plan.layout.home(buffer)) {
        Some(Home::Caller(index)) => format!("the tensor '{}'", model.argument_names[index]),
        _ => "an operand".into(),
    }
}

/// The buffers written by launches that may still be running: the last one that did not overlap, and all since.
///
/// Buffers go by their addresses, so an input and an output that the caller put in one place are one buffer.
#[derive(Default)]
struct InFlight(FxHashSet<Address>);

impl InFlight {
    /// Adds the next launch, and says whether it may start before the others end.
    fn admit(&mut self, waits: bool, template: &Template, base: impl Fn(Buffer) -> Address) -> bool {
        let overlap = !waits && !template.early_reads.iter().any(|&buffer| self.0.contains(&base(buffer)));
        if !overlap || template.releases_after_wait {
            self.0.clear();
        }
        self.0.extend(template.written.iter().map(|&buffer| base(buffer)));
        overlap
    }
}

/// Encoded tensor maps. An entry owns no memory, so forgetting them all holds up no step.
#[derive(Default)]
struct TensorMaps(FxHashMap<(Address, TensorMap), [u8; 128]>);

impl TensorMaps {
    const CAPACITY: usize = 1700;

    fn encode(&mut self, device: &dyn Device, address: Address, map: &TensorMap) -> Result<[u8; 128]> {
        let key = (address, *map);
        if let Some(bytes) = self.0.get(&key) {
            return Ok(*bytes);
        }
        if self.0.len() == Self::CAPACITY {
            self.0.clear();
        }
        let bytes = device.encode_tensor_map(address, map)?;
        self.0.insert(key, bytes);
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use nibble_device::Kernel;
    use nibble_graph::ValueId;

    use super::*;

    /// Each call is (values read early, values written). Value `i` is at `addresses[i]`.
    fn overlaps(addresses: &[Address], calls: &[(&[usize], &[usize])]) -> Vec<bool> {
        let buffers = |ids: &[usize]| ids.iter().map(|&id| Buffer::Value(ValueId(id))).collect();
        let base = |buffer| match buffer {
            Buffer::Value(id) => addresses[id.0],
            _ => unreachable!(),
        };
        let mut in_flight = InFlight::default();
        let admit = |(index, &(early_reads, written))| {
            let template = Template {
                launch: Launch {
                    kernel: Kernel(0),
                    grid: [1; 3],
                    threads: 32,
                    shared_bytes: 0,
                    overlap: false,
                    params: Vec::new(),
                },
                holes: Default::default(),
                written: Vec::into(buffers(written)),
                early_reads: buffers(early_reads),
                releases_after_wait: false,
                unless_same: None,
                name: NameId(0),
                traffic: 0,
                phases: None,
            };
            in_flight.admit(index == 0, &template, base)
        };
        calls.iter().enumerate().map(admit).collect()
    }

    #[test]
    fn an_early_read_waits_for_its_writer_once() {
        let calls: [(&[usize], &[usize]); 5] = [(&[], &[0]), (&[], &[1]), (&[0], &[2]), (&[0, 1], &[]), (&[2], &[])];
        assert_eq!(overlaps(&[256, 512, 768], &calls), [false, true, false, true, false]);
    }

    #[test]
    fn buffers_at_one_address_are_one() {
        let calls: [(&[usize], &[usize]); 2] = [(&[], &[1]), (&[0], &[])];
        assert_eq!(overlaps(&[256, 512], &calls), [false, true]);
        assert_eq!(overlaps(&[256, 256], &calls), [false, false]);
    }
}
