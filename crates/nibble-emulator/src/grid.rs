//! Spreads the blocks of a launch over the cores.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use nibble_device::Launch;
use nibble_device::table::{PaddedParams, cores};

use crate::block::Block;
use crate::compiler::HostKernel;
use crate::cooperation::Cooperation;
use crate::memory::{Mapping, Memory, Span};
use crate::scheduler::Scheduler;
use crate::stacks::Stacks;

/// The work, in nanoseconds, that pays for starting one more thread.
const WORTH_A_THREAD: u64 = 300_000;

/// What one core needs to run blocks.
pub struct Worker {
    stacks: Stacks,
    shared: (Mapping, Range<usize>),
}

impl Worker {
    /// `shared_limit` is the most shared memory that a launch will ask for.
    pub fn new(stacks: Stacks, shared_limit: usize) -> Result<Self> {
        Ok(Self { stacks, shared: Mapping::guarded(shared_limit).context("cannot allocate shared memory")? })
    }

    /// Runs blocks until none is left; or one, beside the `others` of a cooperative launch.
    fn work(
        &mut self,
        kernel: &HostKernel,
        launch: &Launch,
        memory: &Memory,
        next: &AtomicU64,
        others: Option<&Cooperation>,
    ) -> Result<()> {
        // SAFETY: the launch was checked against the limit, and the worker's mapping outlives the span.
        let shared = unsafe { Span::at_end(&self.shared.1, kernel.signature.shared_bytes_of(launch) as usize, 1024) };
        let params = PaddedParams::new(launch);
        let block = Block::new(launch, &shared, memory);
        let mut scheduler = Scheduler::new(&block, &mut self.stacks, kernel.entry, &params);
        let [width, height, depth] = launch.grid.map(u64::from);
        let blocks = width * height * depth;
        loop {
            let number = next.fetch_add(1, Relaxed);
            if number >= blocks {
                return Ok(());
            }
            let index = [number % width, number / width % height, number / (width * height)].map(|i| i as u32);
            shared.poison();
            let result =
                scheduler.run(index, number % 2 == 1, others).and_then(|()| shared.check_margins("shared memory"));
            if let Some(others) = others {
                others.leave(result.is_err());
                return result.with_context(|| format!("block {index:?}"));
            }
            result.inspect_err(|_| next.store(blocks, Relaxed)).with_context(|| format!("block {index:?}"))?;
        }
    }
}

/// Runs a launch that has passed the kernel's check. A cooperative one needs a worker for each block.
pub fn run(workers: &mut [Worker], kernel: &HostKernel, launch: &Launch, memory: &Memory) -> Result<()> {
    let blocks: u64 = launch.grid.map(u64::from).iter().product();
    let worthwhile = kernel.nanoseconds_per_block.load(Relaxed).saturating_mul(blocks) / WORTH_A_THREAD;
    let cooperation = kernel.signature.cooperative.then(|| Cooperation::new(blocks as usize));
    let most = blocks.min(workers.len().min(cores()) as u64);
    let count = if cooperation.is_some() { blocks } else { worthwhile.clamp(1, most) };
    let (first, others) = workers[..count as usize].split_at_mut(1);
    let (next, start) = (&AtomicU64::new(0), Instant::now());
    thread::scope(|scope| {
        let cooperation = cooperation.as_ref();
        let work = move |worker: &mut Worker| worker.work(kernel, launch, memory, next, cooperation);
        // A thread that cannot be had leaves its share to the others, unless they would wait for it.
        let helpers: Vec<_> = others
            .iter_mut()
            .flat_map(|worker| thread::Builder::new().spawn_scoped(scope, move || work(worker)))
            .collect();
        let own = match cooperation.filter(|_| helpers.len() + 1 < count as usize) {
            Some(cooperation) => {
                cooperation.leave(true);
                Err(anyhow!("a cooperative launch needs {count} threads, and the system has refused some"))
            }
            None => work(&mut first[0]),
        };
        let joined = helpers.into_iter().map(|helper| helper.join().unwrap_or_else(|p| std::panic::resume_unwind(p)));
        joined.fold(own, Result::and)
    })?;
    kernel.nanoseconds_per_block.store(start.elapsed().as_nanos() as u64 * count / blocks, Relaxed);
    memory.check_margins(&launch.params)
}
