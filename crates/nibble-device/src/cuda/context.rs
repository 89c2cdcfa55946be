//! A GPU's primary context, its two streams, and the driver objects that belong to it.
//!
//! A context lasts as long as the process: ONNX Runtime may free a tensor after it has released the provider.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};

use anyhow::{Context as _, Result};
use cudarc::driver::sys::{self, CUcontext, CUdevice, CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags};

use super::driver::{Version, check};
use super::lock;
use crate::Address;
use crate::pool::Backing;

/// A pointer that the driver gave out.
pub struct Handle<T>(pub *mut T);

// SAFETY: the driver's objects may be used from any thread; graphs, the exception, only change behind `&mut`.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

pub struct Context {
    pub driver: Version,
    raw: Handle<sys::CUctx_st>,
    /// Runs everything. It is a blocking stream, so it is ordered with the legacy default stream, where other
    /// libraries fill and read the tensors that they bind.
    queue: Handle<sys::CUstream_st>,
    /// Only records. It does not block, as the legacy stream cannot be used while a blocking one is being captured.
    capture: Mutex<Handle<sys::CUstream_st>>,
    /// A list of launches holds it for reading, and the loading of a module for writing.
    turn: RwLock<()>,
    /// Lets only one module wait for that turn, since launches would queue behind all that do.
    next_module: Mutex<()>,
}

/// Keeps a context current on this thread, and then restores the caller's.
pub struct Bound(CUcontext);

impl Bound {
    #[inline]
    fn new(context: CUcontext) -> Result<Self> {
        let mut previous = null_mut();
        // SAFETY: the pointer is valid, and the context is never released.
        unsafe {
            call!(cuCtxGetCurrent(&mut previous))?;
            if previous == context {
                return Ok(Self(null_mut()));
            }
            call!(cuCtxSetCurrent(context))?;
        }
        Ok(Self(previous))
    }
}

impl Drop for Bound {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: this context was current a moment ago.
            warn(unsafe { call!(cuCtxSetCurrent(self.0)) });
        }
    }
}

/// For a failure that has no caller to go to.
pub fn warn(result: Result<()>) {
    if let Err(error) = result {
        eprintln!("nibble: warning: {error:#}");
    }
}

impl Context {
    pub fn new(device: CUdevice, driver: Version) -> Result<Self> {
        let (mut raw, mut queue, mut capture) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the pointers are valid, and the context is current when its streams are made.
        unsafe {
            call!(cuDevicePrimaryCtxRetain(&mut raw, device))
                .context("the GPU cannot be opened; it may be full, or held by another process in exclusive mode")?;
            let _bound = Bound::new(raw)?;
            call!(cuStreamCreate(&mut queue, CUstream_flags::CU_STREAM_DEFAULT as u32))?;
            call!(cuStreamCreate(&mut capture, CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        }
        Ok(Self {
            driver,
            raw: Handle(raw),
            queue: Handle(queue),
            capture: Mutex::new(Handle(capture)),
            turn: RwLock::default(),
            next_module: Mutex::default(),
        })
    }

    #[inline]
    pub fn bind(&self) -> Result<Bound> {
        Bound::new(self.raw.0)
    }

    pub fn queue(&self) -> CUstream {
        self.queue.0
    }

    /// Whether a graph can say that a kernel may start before the one ahead of it ends.
    pub fn has_programmatic_edges(&self) -> bool {
        self.driver.at_least(12, 3)
    }

    /// The stream to record on. Calls that wait for the whole context hold it too, as they could spoil a recording.
    pub fn capture(&self) -> MutexGuard<'_, Handle<sys::CUstream_st>> {
        lock(&self.capture)
    }

    /// Keeps modules from loading. The driver takes one call at a time, so each of a step's hundreds of launches could
    /// otherwise wait for one.
    pub fn without_loading(&self) -> impl Sized {
        self.turn.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The turn to load a module.
    pub fn between_steps(&self) -> impl Sized {
        let next = lock(&self.next_module);
        // In this order, the turn is free before the next module can ask for it.
        (self.turn.write().unwrap_or_else(PoisonError::into_inner), next)
    }

    #[inline]
    pub fn synchronize(&self) -> Result<()> {
        let _bound = self.bind()?;
        // SAFETY: the stream is never destroyed.
        unsafe { call!(cuStreamSynchronize(self.queue())) }
    }

    /// Makes calls that a capture on another thread would otherwise forbid, and that would spoil it.
    pub fn beside_captures<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let (_bound, mut mode) = (self.bind()?, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the pointer is valid.
        let mut swap = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        swap()?;
        let result = calls();
        swap().and(result)
    }

    /// Runs a destructor's calls.
    pub fn destroy(&self, calls: impl FnOnce() -> Result<()>) {
        warn(self.bind().and_then(|_bound| calls()));
    }
}

impl Backing for Context {
    fn reserve(&self, bytes: usize) -> Result<Option<Address>> {
        let (_bound, mut address) = (self.bind()?, 0);
        // SAFETY: the pointer is valid.
        match unsafe { sys::cuMemAlloc_v2(&mut address, bytes) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
            result => check(result, "cuMemAlloc").map(|()| Some(address)),
        }
    }

    fn release(&self, address: Address) -> Result<()> {
        self.synchronize()?;
        let (_bound, _no_capture) = (self.bind()?, self.capture());
        // SAFETY: the pool releases what `reserve` gave it, once, and the queue is done with it.
        unsafe { call!(cuMemFree_v2(address)) }
    }

    fn free_bytes(&self) -> Result<usize> {
        let (_bound, mut free, mut total) = (self.bind()?, 0, 0);
        // SAFETY: the pointers are valid.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free)
    }
}

pub struct Event {
    context: &'static Context,
    raw: Handle<sys::CUevent_st>,
}

impl Event {
    pub fn new(context: &'static Context, flags: CUevent_flags) -> Result<Self> {
        let (_bound, mut raw) = (context.bind()?, null_mut());
        // SAFETY: the pointer is valid.
        unsafe { call!(cuEventCreate(&mut raw, flags as u32))? };
        Ok(Self { context, raw: Handle(raw) })
    }

    pub fn raw(&self) -> CUevent {
        self.raw.0
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver keeps it until a pending record is done.
        self.context.destroy(|| unsafe { call!(cuEventDestroy_v2(self.raw.0)) });
    }
}

/// Page-locked host memory that the GPU can reach, uninitialised.
pub struct Pinned {
    context: &'static Context,
    start: Handle<c_void>,
    pub device_address: Address,
}

impl Pinned {
    pub fn new(context: &'static Context, bytes: usize) -> Result<Self> {
        let (_bound, mut start) = (context.bind()?, null_mut());
        // SAFETY: the pointer is valid.
        unsafe { call!(cuMemHostAlloc(&mut start, bytes.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP))? };
        let mut pinned = Self { context, start: Handle(start), device_address: 0 };
        // SAFETY: the memory was allocated as mapped.
        unsafe { call!(cuMemHostGetDevicePointer_v2(&mut pinned.device_address, start, 0))? };
        Ok(pinned)
    }

    pub fn start(&self) -> *mut u8 {
        self.start.0.cast()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.context.destroy(|| {
            self.context.synchronize()?;
            let _no_capture = self.context.capture();
            // SAFETY: the memory is ours, and the queue is done with it.
            unsafe { call!(cuMemFreeHost(self.start.0)) }
        });
    }
}
