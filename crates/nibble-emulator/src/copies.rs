//! Asynchronous copies and barriers. Data lands as late as a GPU may deliver it, and poison stands in until then.
//!
//! Kernels call the `extern` functions, on their fibers.

use std::collections::VecDeque;
use std::ptr;

use anyhow::{Result, anyhow, ensure};

use crate::abi::{Stop, Thread};
use crate::block::Block;
use crate::memory::POISON;

/// A copy whose two ranges have been checked.
struct Transfer {
    to: usize,
    /// None writes zeros.
    from: Option<usize>,
    bytes: usize,
}

impl Transfer {
    #[inline]
    fn start(block: &Block, call: &str, to: usize, from: Option<usize>, bytes: usize) -> Result<Self> {
        block.check_shared(call, to, bytes, 16)?;
        from.map_or(Ok(()), |from| block.check_global(call, from, bytes))?;
        // SAFETY: the range lies in the block's shared memory.
        unsafe { ptr::write_bytes(to as *mut u8, POISON, bytes) };
        Ok(Self { to, from, bytes })
    }

    fn land(&self) {
        // SAFETY: `start` checked both ranges, and nothing is freed during a launch.
        unsafe {
            match self.from {
                Some(from) => ptr::copy_nonoverlapping(from as *const u8, self.to as *mut u8, self.bytes),
                None => ptr::write_bytes(self.to as *mut u8, 0, self.bytes),
            }
        }
    }
}

#[derive(Default)]
struct Queue {
    /// Each with the number of its group.
    transfers: VecDeque<(u32, Transfer)>,
    committed: u32,
    /// The barrier and parity that the thread last stopped for.
    awaited: (usize, u32),
}

/// The copies that a block has under way.
pub struct Copies {
    threads: Vec<Queue>,
    /// Each with the address of its barrier.
    bulk: Vec<(usize, Transfer)>,
}

impl Copies {
    pub fn new(threads: usize) -> Self {
        Self { threads: std::iter::repeat_with(Queue::default).take(threads).collect(), bulk: Vec::new() }
    }

    /// Readies for the next block.
    pub fn finish(&mut self) -> Result<()> {
        self.threads.iter_mut().for_each(|queue| queue.transfers.clear());
        ensure!(self.bulk.is_empty(), "the block ends with a bulk copy that no thread has awaited");
        Ok(())
    }

    /// Whether a thread that stopped in `barrier_await` may go on.
    pub fn may_pass(&mut self, thread: usize) -> bool {
        let (address, parity) = self.threads[thread].awaited;
        self.phase_is_over(address, parity)
    }

    fn phase_is_over(&mut self, address: usize, parity: u32) -> bool {
        let mut barrier = Barrier::read(address);
        if u32::from(barrier.parity) == parity & 1 {
            self.settle(address, &mut barrier);
            barrier.write(address);
        }
        u32::from(barrier.parity) != parity & 1
    }

    /// Once all arrivals are in, lands the barrier's copies and ends the phase if they are what it expects.
    fn settle(&mut self, address: usize, barrier: &mut Barrier) {
        if barrier.pending > 0 {
            return;
        }
        for (_, transfer) in self.bulk.extract_if(.., |copy| copy.0 == address) {
            transfer.land();
            barrier.bytes -= transfer.bytes as i32;
        }
        if barrier.bytes == 0 {
            *barrier = Barrier { pending: barrier.arrivals, parity: !barrier.parity, ..*barrier };
        }
    }
}

/// The contents of a barrier's eight bytes of shared memory.
#[derive(Clone, Copy)]
struct Barrier {
    /// Expected and not yet landed.
    bytes: i32,
    pending: u16,
    arrivals: u16,
    parity: bool,
}

impl Barrier {
    const MAX_ARRIVALS: u32 = 0x7ffe;
    const MAX_BYTES: i32 = (1 << 20) - 1;

    fn check(block: &Block, call: &str, address: usize) -> Result<()> {
        block.check_shared(call, address, 8, 8)?;
        let Self { pending, arrivals, .. } = Self::read(address);
        let valid = (1..=Self::MAX_ARRIVALS).contains(&arrivals.into()) && pending <= arrivals;
        ensure!(valid, "{call}: the barrier is not initialised, or has been overwritten");
        Ok(())
    }

    fn read(address: usize) -> Self {
        // SAFETY: every barrier's address is checked to be an aligned word of shared memory when a kernel passes it.
        let word = unsafe { *(address as *const u64) };
        let arrivals = (word >> 48) as u16 & 0x7fff;
        Self { bytes: word as i32, pending: (word >> 32) as u16, arrivals, parity: word >> 63 == 1 }
    }

    fn write(self, address: usize) {
        let counts = u64::from(self.pending) | u64::from(self.arrivals) << 16 | u64::from(self.parity) << 31;
        // SAFETY: as in `read`.
        unsafe { *(address as *mut u64) = u64::from(self.bytes as u32) | counts << 32 };
    }
}

fn with_queue(thread: &Thread, change: impl FnOnce(&mut Queue)) {
    change(&mut thread.block.copies.borrow_mut().threads[thread.index[0] as usize]);
}

pub extern "C" fn copy_async(thread: &Thread, to: usize, from: usize, valid: bool) {
    let transfer = thread.require(Transfer::start(thread.block, "copy_async", to, valid.then_some(from), 16));
    with_queue(thread, |queue| queue.transfers.push_back((queue.committed, transfer)));
}

pub extern "C" fn commit_copies(thread: &Thread) {
    with_queue(thread, |queue| queue.committed = queue.committed.wrapping_add(1));
}

pub extern "C" fn await_copies(thread: &Thread, pending: u32) {
    with_queue(thread, |queue| {
        while let Some((group, transfer)) = queue.transfers.front()
            && queue.committed.wrapping_sub(*group) > pending
        {
            transfer.land();
            queue.transfers.pop_front();
        }
    });
}

pub extern "C" fn barrier_init(thread: &Thread, address: usize, arrivals: u32) {
    thread.require(thread.block.check_shared("barrier_init", address, 8, 8));
    if !(1..=Barrier::MAX_ARRIVALS).contains(&arrivals) {
        thread.require(Err(anyhow!("barrier_init: a barrier cannot count {arrivals} arrivals")))
    }
    Barrier { bytes: 0, pending: arrivals as u16, arrivals: arrivals as u16, parity: false }.write(address);
}

pub extern "C" fn barrier_arrive(thread: &Thread, address: usize, bytes: u32) {
    thread.require(arrive(thread.block, address, bytes));
}

fn arrive(block: &Block, address: usize, bytes: u32) -> Result<()> {
    Barrier::check(block, "barrier_arrive", address)?;
    let mut copies = block.copies.borrow_mut();
    let mut barrier = Barrier::read(address);
    copies.settle(address, &mut barrier);
    ensure!(barrier.pending > 0, "barrier_arrive: one arrival too many, while {} bytes are due", barrier.bytes);
    barrier.pending -= 1;
    barrier.bytes = barrier.bytes.saturating_add_unsigned(bytes);
    ensure!(barrier.bytes <= Barrier::MAX_BYTES, "barrier_arrive: a barrier cannot expect {} bytes", barrier.bytes);
    if barrier.bytes == 0 {
        copies.settle(address, &mut barrier);
    }
    barrier.write(address);
    Ok(())
}

pub extern "C" fn barrier_await(thread: &Thread, address: usize, parity: u32, line: u32) {
    thread.require(Barrier::check(thread.block, "barrier_await", address));
    if !thread.block.copies.borrow_mut().phase_is_over(address, parity) {
        with_queue(thread, |queue| queue.awaited = (address, parity));
        thread.yielder.suspend(Stop::new(Stop::BARRIER, line));
    }
}

pub extern "C" fn copy_bulk(thread: &Thread, to: usize, from: usize, bytes: u32, barrier: usize) {
    thread.require(Barrier::check(thread.block, "copy_bulk", barrier));
    let transfer = thread.require(Transfer::start(thread.block, "copy_bulk", to, Some(from), bytes as usize));
    thread.block.copies.borrow_mut().bulk.push((barrier, transfer));
}
