//! Turns a plan and the caller's addresses into launches.

use anyhow::{Context, Result, bail};
use nibble_device::{Address, Device, Launch, TensorMap};
use nibble_ops::{Buffer, Place};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::kernels::NameId;
use crate::layout::{Home, Layout};
use crate::model::Model;
use crate::plan::Plan;
use crate::template::Template;

/// Where a step's memory is.
#[derive(Default, PartialEq)]
pub(crate) struct Addresses {
    /// The inputs, then the outputs.
    pub arguments: Vec<Address>,
    pub arena: Address,
    /// Stands for every empty buffer.
    pub nowhere: Address,
}

impl Addresses {
    /// Appends the next argument.
    pub fn push(&mut self, shape: &[usize], address: Address) {
        self.arguments.push(if shape.contains(&0) { self.nowhere } else { address });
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
}

/// The launches of the last step. Their memory is reused, so binding again allocates little or nothing.
#[derive(Default)]
pub(crate) struct Binding {
    pub launches: Vec<Launch>,
    pub origins: Vec<Origin>,
    /// Changes whenever `launches` may have.
    pub version: u64,
    /// The plan and addresses that `launches` are for.
    plan: Option<u64>,
    addresses: Addresses,
    in_flight: InFlight,
    maps: TensorMaps,
}

impl Binding {
    pub fn update(
        &mut self,
        device: &dyn Device,
        model: &Model,
        plan: &Plan,
        addresses: &Addresses,
        overlaps: bool,
    ) -> Result<()> {
        if self.plan == Some(plan.id) && self.addresses == *addresses {
            return Ok(());
        }
        self.plan = None;
        self.version += 1;
        self.origins.clear();
        let base = |buffer| addresses.of(buffer, &plan.layout);
        let address = |place: Place| base(place.buffer) + place.offset as u64;
        for (node, planned) in plan.nodes.iter().enumerate() {
            for template in &planned.templates {
                if template.unless_same.is_some_and(|(a, b)| address(a) == address(b)) {
                    continue;
                }
                let index = self.origins.len();
                self.origins.push(Origin { node, name: template.name, traffic: template.traffic });
                match self.launches.get_mut(index) {
                    Some(launch) => copy_launch(launch, &template.launch),
                    None => self.launches.push(template.launch.clone()),
                }
                let launch = &mut self.launches[index];
                launch.overlap = overlaps && self.in_flight.admit(index == 0, template, base);
                for hole in &template.holes {
                    let (address, field) = (address(hole.place), &mut launch.params[hole.at..]);
                    if address & (hole.align as u64 - 1) != 0 {
                        let (node, tensor) = (&model.nodes[node].label, describe(model, plan, hole.place.buffer));
                        bail!("{node}: {tensor} must be aligned to {} bytes, but is at {address:#x}", hole.align);
                    }
                    match &hole.map {
                        None => field[..8].copy_from_slice(&address.to_le_bytes()),
                        Some(map) => {
                            let encoded = self.maps.encode(device, address, map);
                            field[..128].copy_from_slice(&encoded.with_context(|| model.nodes[node].label.clone())?);
                        }
                    }
                }
            }
        }
        self.launches.truncate(self.origins.len());
        self.addresses.arguments.clone_from(&addresses.arguments);
        (self.addresses.arena, self.addresses.nowhere) = (addresses.arena, addresses.nowhere);
        self.plan = Some(plan.id);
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
    fn admit(&mut self, first: bool, template: &Template, base: impl Fn(Buffer) -> Address) -> bool {
        let overlap = !first && !template.early_reads.iter().any(|&buffer| self.0.contains(&base(buffer)));
        if !overlap {
            self.0.clear();
        }
        self.0.extend(template.written.iter().map(|&buffer| base(buffer)));
        overlap
    }
}

/// Encoded tensor maps, by address.
#[derive(Default)]
struct TensorMaps {
    encoded: FxHashMap<Address, Vec<(TensorMap, [u8; 128])>>,
    count: usize,
}

impl TensorMaps {
    const CAPACITY: usize = 2048;

    fn encode(&mut self, device: &dyn Device, address: Address, map: &TensorMap) -> Result<[u8; 128]> {
        if self.count == Self::CAPACITY {
            *self = Self::default();
        }
        let known = self.encoded.entry(address).or_default();
        if let Some((_, bytes)) = known.iter().rev().find(|entry| entry.0 == *map) {
            return Ok(*bytes);
        }
        let bytes = device.encode_tensor_map(address, map)?;
        known.push((map.clone(), bytes));
        self.count += 1;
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
                holes: Vec::new(),
                written: buffers(written),
                early_reads: buffers(early_reads),
                unless_same: None,
                name: NameId(0),
                traffic: 0,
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
