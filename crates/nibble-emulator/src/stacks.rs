//! The fibers' stacks. All lie in one range, so a stack pointer tells whether a kernel is running, and which thread.

use std::sync::OnceLock;

use anyhow::{Context, Result};
use corosensei::stack::StackPointer;

use crate::abi::{Thread, WARP};
use crate::memory::{Mapping, PAGE};

pub const MAX_WORKERS: usize = 16;
pub const MAX_THREADS: usize = 1024;
// `host::thread()` has the same two numbers.
const SIZE: usize = 1 << 18;
const STAGGER: usize = 128;
const _: () = assert!(size_of::<Thread>() <= STAGGER);

static ALL: OnceLock<Mapping> = OnceLock::new();

/// The record of the thread whose stack holds `address`.
pub fn thread_at(address: usize) -> Option<usize> {
    ALL.get()?.0.contains(&address).then(|| record(address))
}

fn record(address: usize) -> usize {
    (address | (SIZE - 1)) + 1 - (address / SIZE % WARP + 1) * STAGGER
}

/// One worker's stacks, opened when first needed and then kept.
pub struct Stacks {
    all: &'static Mapping,
    start: usize,
    opened: usize,
}

impl Stacks {
    /// # Safety
    /// No other `Stacks` of this `worker` is alive.
    pub unsafe fn new(worker: usize) -> Result<Self> {
        assert!(worker < MAX_WORKERS);
        let all = match ALL.get() {
            Some(all) => all,
            None => {
                let mapping = Mapping::reserve((MAX_WORKERS * MAX_THREADS + 1) * SIZE);
                let mapping = mapping.context("cannot reserve addresses for the emulator's stacks")?;
                ALL.get_or_init(|| mapping)
            }
        };
        Ok(Self { all, start: all.0.start.next_multiple_of(SIZE) + worker * MAX_THREADS * SIZE, opened: 0 })
    }

    pub fn get(&mut self, thread: usize) -> Result<Stack> {
        assert!(thread < MAX_THREADS);
        while self.opened <= thread {
            let start = self.start + self.opened * SIZE;
            self.all.open(start + PAGE..start + SIZE).context("cannot allocate a stack for an emulated thread")?;
            self.opened += 1;
        }
        Ok(Stack(self.start + thread * SIZE))
    }
}

/// From the bottom: a guard page, the frames, and the thread's record.
pub struct Stack(usize);

impl Stack {
    pub fn record(&self) -> usize {
        record(self.0)
    }
}

// SAFETY: the stack is aligned, open above its guard page, and never unmapped.
unsafe impl corosensei::stack::Stack for Stack {
    fn base(&self) -> StackPointer {
        StackPointer::new(self.record()).expect("no mapping is at address 0")
    }

    fn limit(&self) -> StackPointer {
        StackPointer::new(self.0).expect("no mapping is at address 0")
    }
}
