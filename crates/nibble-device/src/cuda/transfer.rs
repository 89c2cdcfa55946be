//! Uploads from ordinary host memory.
//!
//! Weights come from a mapped file, where one thread spends more time on page faults and copying than the bus needs.
//! So several threads each fill one pinned buffer while their other one is on its way.

use std::sync::Mutex;
use std::{ptr, thread};

use anyhow::Result;
use cudarc::driver::sys::{CUevent_flags, CUpointer_attribute};

use super::context::{Context, Event, Pinned};
use super::lock;
use crate::Address;
use crate::table::cores;

const BUFFER_BYTES: usize = 2 << 20;
/// The bytes that pay for starting one more thread.
const WORTH_A_THREAD: usize = 1 << 20;
const MAX_THREADS: usize = 8;

/// One thread's two buffers.
struct Lane {
    buffers: Pinned,
    /// Each fires when its buffer has been read.
    sent: [Event; 2],
    turn: usize,
}

impl Lane {
    fn new(context: &'static Context) -> Result<Self> {
        let event = || Event::new(context, CUevent_flags::CU_EVENT_DISABLE_TIMING);
        Ok(Self { buffers: Pinned::new(context, 2 * BUFFER_BYTES)?, sent: [event()?, event()?], turn: 0 })
    }

    fn send(&mut self, context: &Context, to: Address, from: &[u8]) -> Result<()> {
        let _bound = context.bind()?;
        for (chunk, to) in from.chunks(BUFFER_BYTES).zip((to..).step_by(BUFFER_BYTES)) {
            self.turn ^= 1;
            let sent = self.sent[self.turn].raw();
            // SAFETY: the chunk fits the buffer, which the GPU has finished reading once its event has fired.
            unsafe {
                let buffer = self.buffers.start().add(self.turn * BUFFER_BYTES);
                call!(cuEventSynchronize(sent))?;
                ptr::copy_nonoverlapping(chunk.as_ptr(), buffer, chunk.len());
                call!(cuMemcpyHtoDAsync_v2(to, buffer.cast(), chunk.len(), context.queue()))?;
                call!(cuEventRecord(sent, context.queue()))?;
            }
        }
        Ok(())
    }
}

pub struct Uploader {
    context: &'static Context,
    max_threads: usize,
    /// Made when first needed.
    lanes: Mutex<Vec<Lane>>,
}

impl Uploader {
    pub fn new(context: &'static Context) -> Self {
        Self { context, max_threads: cores().min(MAX_THREADS), lanes: Mutex::default() }
    }

    /// Has read all of `from` when it returns.
    pub fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        let (context, threads) = (self.context, self.max_threads.min(from.len() / WORTH_A_THREAD));
        if threads < 2 {
            return self.upload_directly(to, from);
        }
        let mut lanes = lock(&self.lanes);
        while lanes.len() < threads {
            lanes.push(Lane::new(context)?);
        }
        let share = from.len().div_ceil(threads).next_multiple_of(4096);
        let shares = from.chunks(share).zip((to..).step_by(share)).zip(lanes.iter_mut());
        let mut jobs = shares.map(|((from, to), lane)| move || lane.send(context, to, from));
        thread::scope(|scope| {
            let own = jobs.next();
            let helpers: Vec<_> = jobs.map(|job| thread::Builder::new().spawn_scoped(scope, job)).collect();
            own.map_or(Ok(()), |mut job| job())?;
            helpers.into_iter().try_for_each(|helper| helper?.join().unwrap_or_else(|p| std::panic::resume_unwind(p)))
        })
    }

    fn upload_directly(&self, to: Address, from: &[u8]) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        let _bound = self.context.bind()?;
        let (mut attribute, mut memory_type) = (CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0u32);
        // SAFETY: the attribute is one 32-bit word, and `from` is read before this function returns.
        unsafe {
            call!(cuPointerGetAttributes(1, &mut attribute, &mut (&raw mut memory_type).cast(), from.as_ptr() as u64))?;
            call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.context.queue()))?;
        }
        // The driver copies pageable memory, which has no type, at once. Memory that the caller pinned it reads later.
        if memory_type == 0 { Ok(()) } else { self.context.synchronize() }
    }

    /// Frees the pinned buffers.
    pub fn trim(&self) {
        lock(&self.lanes).clear();
    }
}
