//! Runs the threads of one block, each until it needs others.
//!
//! A warp runs as far as it can before the next starts. Every other block takes warps and lanes in descending order,
//! so that a missing barrier shows whichever way the data flows.

use std::cell::UnsafeCell;

use anyhow::{Result, anyhow, bail, ensure};
use corosensei::{Coroutine, CoroutineResult, Yielder};
use nibble_device::table::PaddedParams;

use crate::abi::{self, Entry, Stop, Thread, WARP};
use crate::block::Block;
use crate::cooperation::{Cooperation, Wakening};
use crate::stacks::{Stack, Stacks};
use crate::warp::{Registers, place};

const READY: Stop = Stop::new(Stop::READY, 0);
const RETURNED: Stop = Stop::new(Stop::RETURNED, 0);

struct Fiber(Coroutine<(), Stop, (), Stack>);

impl Fiber {
    #[inline(always)]
    fn resume(&mut self, block: &Block) -> Result<Stop> {
        match self.0.resume(()) {
            CoroutineResult::Yield(stop) if stop.reason() == Stop::FAILED => {
                Err(block.failure.take().unwrap_or_else(|| anyhow!("a thread failed")))
            }
            CoroutineResult::Yield(stop) => Ok(stop),
            CoroutineResult::Return(()) => Ok(RETURNED),
        }
    }
}

impl Drop for Fiber {
    fn drop(&mut self) {
        // SAFETY: no frame on a fiber owns anything while it is suspended.
        unsafe { self.0.force_reset() };
    }
}

struct Warp {
    /// In the order in which they run, as are `stops`.
    fibers: Vec<Fiber>,
    stops: [Stop; WARP],
    registers: Box<UnsafeCell<Registers>>,
}

/// Runs blocks of one launch, one after the other.
pub struct Scheduler<'a> {
    block: &'a Block<'a>,
    stacks: &'a mut Stacks,
    entry: Entry,
    params: &'a PaddedParams,
    warps: Vec<Warp>,
    descending: bool,
}

impl<'a> Scheduler<'a> {
    pub fn new(block: &'a Block<'a>, stacks: &'a mut Stacks, entry: Entry, params: &'a PaddedParams) -> Self {
        let warp = |_| Warp { fibers: Vec::with_capacity(WARP), stops: [READY; WARP], registers: Box::default() };
        let warps = (0..block.header.size[0] as usize / WARP).map(warp).collect();
        Self { block, stacks, entry, params, warps, descending: false }
    }

    pub fn run(&mut self, index: [u32; 3], descending: bool, others: Option<&Cooperation>) -> Result<()> {
        self.block.header.index.set(index);
        self.block.header.awaited_previous.set(0);
        self.descending = descending;
        self.start_fibers()?;
        let mut has_news = false;
        loop {
            let (mut progress, round) = (self.release_workers(), others.map_or(0, Cooperation::round));
            for warp in 0..self.warps.len() {
                progress |= self.advance(warp)?;
            }
            has_news |= progress;
            self.block.header.timed_out.set(0);
            if self.stops().all(|stop| stop == RETURNED) {
                break;
            }
            if self.stops().all(|stop| stop == RETURNED || stop.reason() == Stop::SYNC_BLOCK) {
                self.warps.iter_mut().for_each(Warp::release);
            } else if !progress {
                let Some(others) = others.filter(|_| self.stops().any(|stop| stop.reason() == Stop::POLL)) else {
                    bail!("deadlock: {}", self.whereabouts(0..self.warps.len()));
                };
                if std::mem::take(&mut has_news) {
                    others.announce();
                }
                match others.sleep(round) {
                    Wakening::LookAgain => {}
                    Wakening::TimedOut => self.block.header.timed_out.set(1),
                    Wakening::AnotherFailed => return Ok(()),
                }
            }
        }
        ensure!(self.block.header.awaited_previous.get() != 0, "the block never calls await_previous");
        self.block.copies.borrow_mut().finish()
    }

    /// Lets the workers of a kernel that has others go on, if they have all met.
    fn release_workers(&mut self) -> bool {
        let (count, all) = (self.block.header.workers.get() as usize / WARP, self.warps.len());
        let workers = &mut self.warps[if self.descending { all - count..all } else { 0..count }];
        let have_met = workers.iter().flat_map(|warp| warp.stops).all(|stop| stop.reason() == Stop::SYNC_WORKERS);
        workers.iter_mut().filter(|_| have_met).for_each(Warp::release);
        have_met && count > 0
    }

    fn stops(&self) -> impl Iterator<Item = Stop> {
        self.warps.iter().flat_map(|warp| warp.stops)
    }

    /// The thread that runs at a position.
    fn thread(&self, warp: usize, turn: usize) -> usize {
        let position = warp * WARP + turn;
        if self.descending { self.warps.len() * WARP - 1 - position } else { position }
    }

    fn start_fibers(&mut self) -> Result<()> {
        self.warps.iter_mut().for_each(|warp| warp.fibers.clear());
        let (block, run, params) = (self.block, self.entry.run, self.params.as_ptr());
        for warp in 0..self.warps.len() {
            self.warps[warp].stops = [READY; WARP];
            for turn in 0..WARP {
                let thread = self.thread(warp, turn);
                let stack = self.stacks.get(thread)?;
                let record = stack.record();
                let registers = self.warps[warp].registers.get().cast::<u32>().wrapping_add(place(thread % WARP));
                let body = move |yielder: &Yielder<(), Stop>, ()| {
                    let index = [thread as u32, 0, 0];
                    // SAFETY: the stack has room for the record, where the kernel looks for it. The parameters have
                    // the kernel's size and alignment.
                    unsafe {
                        (record as *mut Thread).write(Thread {
                            index,
                            registers,
                            block,
                            suspend: abi::suspend,
                            yielder,
                        });
                        run(params);
                    }
                };
                // SAFETY: the scheduler owns the fiber and outlives nothing that the body borrows.
                self.warps[warp].fibers.push(Fiber(unsafe { Coroutine::with_stack_unchecked(stack, body) }));
            }
        }
        Ok(())
    }

    /// Runs a warp until it needs other warps. Returns whether any lane did more than poll in vain.
    fn advance(&mut self, index: usize) -> Result<bool> {
        let mut progress = self.warps[index].poll(self.block)?;
        let mut has_polled = progress;
        loop {
            for turn in 0..WARP {
                if self.warps[index].stops[turn].reason() == Stop::BARRIER
                    && self.block.copies.borrow_mut().may_pass(self.thread(index, turn))
                {
                    self.warps[index].stops[turn] = READY;
                }
            }
            let warp = &mut self.warps[index];
            if !warp.stops.contains(&READY) && !std::mem::take(&mut has_polled) {
                return Ok(progress);
            }
            progress = true;
            warp.run_in_step(self.block)?;
            let waiting = |reason| warp.stops.iter().any(|stop| stop.reason() == reason);
            if waiting(Stop::BARRIER) || waiting(Stop::POLL) || !warp.stops.iter().any(|stop| stop.is_warp_wide()) {
                continue;
            }
            // Only `sync_warp` may be reached from several places, or after some lanes have returned.
            if warp.stops.iter().any(|&stop| stop != RETURNED && stop.reason() != Stop::SYNC_WARP) {
                bail!("a warp-wide call is divergent: {}", self.whereabouts(index..index + 1));
            }
            warp.release();
        }
    }

    fn whereabouts(&self, warps: std::ops::Range<usize>) -> String {
        let positions = warps.flat_map(|warp| (0..WARP).map(move |turn| (warp, turn)));
        let mut threads: Vec<_> =
            positions.map(|(w, turn)| (self.thread(w, turn), self.warps[w].stops[turn])).collect();
        threads.sort_by_key(|thread| thread.0);
        let describe = |run: &[(usize, Stop)]| format!("threads {}-{} at {}", run[0].0, run[run.len() - 1].0, run[0].1);
        threads.chunk_by(|a, b| a.1 == b.1).map(describe).collect::<Vec<_>>().join(", ")
    }
}

impl Warp {
    /// Lets each lane that polls look once more. Returns whether any has gone on.
    fn poll(&mut self, block: &Block) -> Result<bool> {
        let mut progress = false;
        for (fiber, stop) in self.fibers.iter_mut().zip(&mut self.stops).filter(|lane| lane.1.reason() == Stop::POLL) {
            *stop = fiber.resume(block)?;
            progress |= stop.reason() != Stop::POLL;
        }
        Ok(progress)
    }

    /// Runs the lanes that are ready, and goes on for as long as all meet at the same warp-wide instruction.
    fn run_in_step(&mut self, block: &Block) -> Result<()> {
        loop {
            for (fiber, stop) in self.fibers.iter_mut().zip(&mut self.stops) {
                if *stop == READY {
                    *stop = fiber.resume(block)?;
                }
            }
            let first = self.stops[0];
            if !first.is_warp_wide() || self.stops.iter().fold(false, |differ, &stop| differ | (stop != first)) {
                return Ok(());
            }
            // SAFETY: all lanes are suspended, and the CPU's features were checked when the emulator was opened.
            unsafe { (*self.registers.get()).execute(first, block)? };
            self.stops = [READY; WARP];
        }
    }

    fn release(&mut self) {
        self.stops = self.stops.map(|stop| if stop == RETURNED { stop } else { READY });
    }
}
