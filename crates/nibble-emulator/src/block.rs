//! The state that the threads of a block share.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use anyhow::{Result, ensure};
use nibble_device::Launch;

use crate::abi::{BlockHeader, RUNTIME};
use crate::copies::Copies;
use crate::memory::{Memory, PAGE, Span};

#[repr(C)]
pub struct Block<'a> {
    pub header: BlockHeader,
    pub failure: Cell<Option<anyhow::Error>>,
    pub copies: RefCell<Copies>,
    shared: Range<usize>,
    memory: &'a Memory,
    /// The allocation that the last copy read.
    last_source: Cell<(usize, usize)>,
}

impl<'a> Block<'a> {
    pub fn new(launch: &Launch, shared: &Span, memory: &'a Memory) -> Self {
        Self {
            header: BlockHeader {
                index: Cell::default(),
                size: [launch.threads, 1, 1],
                grid: launch.grid,
                awaited_previous: Cell::new(0),
                workers: Cell::new(0),
                timed_out: Cell::new(0),
                shared: shared.usable.start,
                runtime: &RUNTIME,
            },
            failure: Cell::new(None),
            copies: RefCell::new(Copies::new(launch.threads as usize)),
            shared: shared.usable.clone(),
            memory,
            last_source: Cell::default(),
        }
    }

    #[inline]
    pub fn check_shared(&self, call: &str, address: usize, bytes: usize, alignment: usize) -> Result<()> {
        let (offset, size) = (address.wrapping_sub(self.shared.start), self.shared.len());
        ensure!(
            offset <= size && bytes <= size - offset,
            "{call} reaches outside shared memory: {bytes} bytes at offset {} of {size}",
            offset as isize
        );
        ensure!(offset.is_multiple_of(alignment), "{call}: shared offset {offset} is not aligned to {alignment}");
        Ok(())
    }

    /// Says which memory a bad address has missed.
    pub fn describe(&self, address: usize) -> String {
        if (self.shared.end..self.shared.end + 2 * PAGE).contains(&address) {
            format!("shared memory: offset {} of {} bytes", address - self.shared.start, self.shared.len())
        } else {
            format!("device memory: {}", self.memory.describe(address))
        }
    }

    /// Checks the source of a copy.
    #[inline]
    pub fn check_global(&self, call: &str, address: usize, bytes: usize) -> Result<()> {
        ensure!(
            (address | bytes).is_multiple_of(16),
            "{call}: {bytes} bytes at the global address {address:#x} are not aligned to 16"
        );
        let (start, end) = self.last_source.get();
        if address < start || address.saturating_add(bytes) > end {
            let allocation = self.memory.find(call, address as u64, bytes)?;
            self.last_source.set((allocation.start, allocation.end));
        }
        Ok(())
    }
}
