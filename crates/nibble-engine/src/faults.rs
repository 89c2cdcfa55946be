//! The host's side of `kernels/common/fault.cuh`, and the other fixed memory that kernels share.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use nibble_device::{Address, Device, MappedMemory, Memory};
use nibble_ops::Buffer;
use rustc_hash::FxHashMap;

use crate::layout::ALIGNMENT;
use crate::lock;

/// Offsets in the fixed memory. The `Fault` record comes first; its `report` pointer follows the padded flag.
const REPORT_POINTER: usize = 8;
const NOWHERE: usize = ALIGNMENT;
const COUNTERS: usize = 2 * ALIGNMENT;
const COUNTER_BYTES: usize = Buffer::COUNTERS * size_of::<u32>();

/// A node's label and a message.
type CheckName = (Arc<str>, &'static str);

pub(crate) struct Faults {
    device: Arc<dyn Device>,
    memory: Memory,
    /// The check's number, the value and the limit; then the number of a check that only warns.
    report: Box<dyn MappedMemory>,
    numbers: Mutex<FxHashMap<CheckName, i64>>,
    /// The messages that have been given as warnings.
    warned: Vec<&'static str>,
}

impl Faults {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        let (memory, report) = (Memory::new(device, COUNTERS + COUNTER_BYTES)?, device.allocate_mapped(4)?);
        let faults = Self { device: device.clone(), memory, report, numbers: Mutex::default(), warned: Vec::new() };
        faults.reset()?;
        Ok(faults)
    }

    pub fn record(&self) -> Address {
        self.memory.address
    }

    pub fn counters(&self) -> Address {
        self.memory.address + COUNTERS as u64
    }

    /// The address of every empty tensor. It is not null, which kernels take for an omitted input.
    pub fn nowhere(&self) -> Address {
        self.memory.address + NOWHERE as u64
    }

    /// The number by which a kernel reports this check.
    pub fn number(&self, node: &Arc<str>, message: &'static str) -> i64 {
        let mut numbers = lock(&self.numbers);
        let next = numbers.len() as i64 + 1;
        *numbers.entry((node.clone(), message)).or_insert(next)
    }

    fn name(&self, number: i64) -> Option<CheckName> {
        lock(&self.numbers).iter().find(|entry| *entry.1 == number).map(|entry| entry.0.clone())
    }

    /// Turns a fault that has been raised by now into an error, and clears it.
    pub fn check(&self) -> Result<()> {
        let word = |index: usize| self.report.words()[index].load(Ordering::Acquire);
        let number = word(0);
        if number == 0 {
            return Ok(());
        }
        // Steps that are still queued must find the fault standing.
        self.device.synchronize()?;
        let (value, limit) = (word(1), word(2));
        self.reset()?;
        // The caller's graphs do not go through the queue.
        self.device.synchronize()?;
        let (node, message) =
            self.name(number).with_context(|| format!("a kernel reported the unknown check {number}"))?;
        bail!("{node}: {}", message.replace("{value}", &value.to_string()).replace("{limit}", &limit.to_string()))
    }

    /// A warning that a kernel has given by now, unless the session has had it.
    pub fn new_warning(&mut self) -> Option<String> {
        let word = &self.report.words()[3];
        let number = Some(word.load(Ordering::Acquire)).filter(|&number| number != 0)?;
        word.store(0, Ordering::Release);
        let (node, message) = self.name(number)?;
        (!self.warned.contains(&message)).then(|| {
            self.warned.push(message);
            format!("{node}: {message}")
        })
    }

    fn reset(&self) -> Result<()> {
        self.report.words()[0].store(0, Ordering::Release);
        self.device.zero(self.memory.address, self.memory.bytes)?;
        self.device.upload(self.record() + REPORT_POINTER as u64, &self.report.address().to_le_bytes())
    }
}
