//! What compiled kernels see of the emulator. `kernels/host/runtime.cuh` is the other side.

use std::cell::Cell;

use corosensei::Yielder;

use crate::block::Block;
use crate::copies;

pub const WARP: usize = 32;

/// Why a thread stopped, in the low byte, and at which source line, above it.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Stop(u32);

impl Stop {
    pub const SYNC_BLOCK: u8 = 1;
    pub const SYNC_WARP: u8 = 2;
    pub const SHUFFLE: u8 = 3;
    pub const MMA_F16: u8 = 4;
    pub const MMA_BF16: u8 = 5;
    pub const MMA_I8: u8 = 6;
    pub const LOAD_MATRICES: u8 = 7;
    pub const LOAD_MATRICES_TRANSPOSED: u8 = 8;
    pub const SYNC_WORKERS: u8 = 9;
    pub const POLL: u8 = 10;
    // The rest are the emulator's own.
    pub const BARRIER: u8 = 11;
    pub const RETURNED: u8 = 12;
    pub const FAILED: u8 = 13;
    pub const READY: u8 = 0;

    pub const fn new(reason: u8, line: u32) -> Self {
        Self(reason as u32 | line << 8)
    }

    pub fn reason(self) -> u8 {
        self.0 as u8
    }

    pub fn is_warp_wide(self) -> bool {
        (Self::SYNC_WARP..=Self::LOAD_MATRICES_TRANSPOSED).contains(&self.reason())
    }
}

impl std::fmt::Display for Stop {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let call = match self.reason() {
            Self::SYNC_BLOCK | Self::SYNC_WORKERS => "sync_block",
            Self::POLL => "polls_again",
            Self::SYNC_WARP => "sync_warp",
            Self::SHUFFLE => "shuffle",
            Self::MMA_F16 | Self::MMA_BF16 | Self::MMA_I8 => "mma",
            Self::LOAD_MATRICES => "load_matrices",
            Self::LOAD_MATRICES_TRANSPOSED => "load_matrices_transposed",
            Self::BARRIER => "barrier_await",
            _ => return write!(f, "the kernel's end"),
        };
        write!(f, "{call} (line {})", self.0 >> 8)
    }
}

#[repr(C)]
pub struct Runtime {
    copy_async: extern "C" fn(&Thread, usize, usize, bool),
    commit_copies: extern "C" fn(&Thread),
    await_copies: extern "C" fn(&Thread, u32),
    barrier_init: extern "C" fn(&Thread, usize, u32),
    barrier_arrive: extern "C" fn(&Thread, usize, u32),
    barrier_await: extern "C" fn(&Thread, usize, u32, u32),
    copy_bulk: extern "C" fn(&Thread, usize, usize, u32, usize),
    fma_to_odd: extern "C" fn(f32, f32, f32) -> f32,
}

pub static RUNTIME: Runtime = Runtime {
    copy_async: copies::copy_async,
    commit_copies: copies::commit_copies,
    await_copies: copies::await_copies,
    barrier_init: copies::barrier_init,
    barrier_arrive: copies::barrier_arrive,
    barrier_await: copies::barrier_await,
    copy_bulk: copies::copy_bulk,
    fma_to_odd,
};

/// The start of a [`Block`].
#[repr(C)]
pub struct BlockHeader {
    pub index: Cell<[u32; 3]>,
    pub size: [u32; 3],
    pub grid: [u32; 3],
    pub awaited_previous: Cell<u32>,
    pub workers: Cell<u32>,
    pub timed_out: Cell<u32>,
    pub shared: usize,
    pub runtime: &'static Runtime,
}

#[repr(C)]
pub struct Thread<'a> {
    pub index: [u32; 3],
    pub registers: *mut u32,
    pub block: &'a Block<'a>,
    pub suspend: unsafe extern "C" fn(&Thread, Stop, usize, usize) -> !,
    // Kernels see no further.
    pub yielder: &'a Yielder<(), Stop>,
}

/// Suspends the fiber, and afterwards goes on at `code` with the stack pointer `stack`.
///
/// # Safety
/// Only `host::stop` may come here. It has saved every register.
pub unsafe extern "C" fn suspend(thread: &Thread, stop: Stop, code: usize, stack: usize) -> ! {
    thread.yielder.suspend(stop);
    // SAFETY: `host::stop` expects this jump, and the frame that it abandons owns nothing.
    unsafe { std::arch::asm!("mov rsp, {}", "jmp {}", in(reg) stack, in(reg) code, options(noreturn)) }
}

impl Thread<'_> {
    /// Ends the block if `result` is an error. The fiber is then abandoned, so its callers must own nothing.
    pub fn require<T>(&self, result: anyhow::Result<T>) -> T {
        result.unwrap_or_else(|error| {
            self.block.failure.set(Some(error.context(format!("thread {}", self.index[0]))));
            loop {
                self.yielder.suspend(Stop::new(Stop::FAILED, 0));
            }
        })
    }
}

/// What a compiled kernel exports.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Entry {
    pub run: unsafe extern "C" fn(params: *const u8),
    pub params_size: u32,
    pub params_alignment: u32,
    pub threads: u32,
}

/// `a * b + c`, where an inexact result becomes the neighbour whose last bit is set.
extern "C" fn fma_to_odd(a: f32, b: f32, c: f32) -> f32 {
    let (product, c) = (f64::from(a) * f64::from(b), f64::from(c));
    let sum = product + c;
    let part = sum - product;
    let lost = (product - (sum - part)) + (c - part);
    let nearest = sum as f32;
    let rest = (sum - f64::from(nearest)) + lost;
    if !nearest.is_finite() || rest == 0.0 || nearest.to_bits() & 1 == 1 {
        nearest
    } else if rest > 0.0 {
        nearest.next_up()
    } else {
        nearest.next_down()
    }
}
