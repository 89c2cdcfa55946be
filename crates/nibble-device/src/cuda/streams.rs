//! A GPU's dealings with the streams and graphs of other libraries.

use std::ffi::c_void;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use cudarc::driver::sys::{self, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus};

use super::context::warn;
use super::device::CudaDevice;
use super::{graph, lock};
use crate::{Address, Device, Launch, Stream, Streams};

fn raw(stream: Stream) -> CUstream {
    stream.0 as CUstream
}

impl CudaDevice {
    fn order(&self, first: CUstream, then: CUstream) -> Result<()> {
        let (_bound, fence) = (self.gpu.context.bind()?, lock(&self.fence));
        // SAFETY: both streams are alive. A wait is for the last record before it, so the event can be used again.
        unsafe {
            call!(cuEventRecord(fence.raw(), first))?;
            call!(cuStreamWaitEvent(then, fence.raw(), 0))
        }
    }
}

/// Lets this thread make the calls that a capture forbids by default, lest they were meant to be recorded.
struct Relaxed(CUstreamCaptureMode);

impl Relaxed {
    fn new() -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is valid.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode))? };
        Ok(Self(mode))
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the pointer is valid.
        warn(unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut self.0)) });
    }
}

type Release = Box<dyn FnOnce() + Send>;

/// # Safety
/// `release` is a boxed [`Release`], given once.
unsafe extern "C" fn call_release(release: *mut c_void) {
    // SAFETY: by this function's condition.
    unsafe { Box::from_raw(release.cast::<Release>())() }
}

impl Streams for CudaDevice {
    fn check(&self, stream: Stream) -> Result<()> {
        let (_bound, mut own, mut its) = (self.gpu.context.bind()?, null_mut(), null_mut());
        // SAFETY: the stream is alive and the pointers are valid.
        unsafe {
            call!(cuCtxGetCurrent(&mut own))?;
            call!(cuStreamGetCtx(raw(stream), &mut its))?;
        }
        ensure!(own == its, "the stream belongs to another GPU or CUDA context; name its GPU with device_id");
        Ok(())
    }

    fn follow(&self, stream: Stream) -> Result<()> {
        self.order(raw(stream), self.gpu.context.queue())
    }

    fn precede(&self, stream: Stream) -> Result<()> {
        self.order(self.gpu.context.queue(), raw(stream))
    }

    fn synchronize_all(&self) -> Result<()> {
        let (_bound, _no_capture) = (self.gpu.context.bind()?, self.gpu.context.capture());
        // SAFETY: the context is current.
        unsafe { call!(cuCtxSynchronize()) }
    }

    fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (_bound, mut status) = (self.gpu.context.bind()?, none);
        // SAFETY: the stream is alive and the pointer is valid.
        unsafe { call!(cuStreamIsCapturing(raw(stream), &mut status))? };
        Ok(status != none)
    }

    fn capture(&self, stream: Stream, launches: &[Launch]) -> Result<()> {
        let (_bound, _relaxed) = (self.gpu.context.bind()?, Relaxed::new()?);
        // Calls of the library need this lock.
        let _no_capture = self.gpu.context.capture();
        launches.iter().try_for_each(|launch| self.gpu.launch(raw(stream), launch, self.records_overlap()))
    }

    fn allocate_idle(&self, bytes: usize) -> Result<Address> {
        let (_bound, _relaxed) = (self.gpu.context.bind()?, Relaxed::new()?);
        let address = self.allocate(bytes)?;
        self.synchronize().inspect_err(|_| warn(self.free(address))).map(|()| address)
    }

    fn on_release(&self, stream: Stream, release: Release) -> Result<()> {
        let (_bound, _relaxed) = (self.gpu.context.bind()?, Relaxed::new()?);
        let (graph, _) = graph::capture_state(&self.gpu.context, raw(stream))?;
        let (mut object, release) = (null_mut(), Box::into_raw(Box::new(release)).cast());
        let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        // SAFETY: the object owns `release`. Our reference to it goes once the graph has its own.
        unsafe {
            call!(cuUserObjectCreate(&mut object, release, Some(call_release), 1, flags))?;
            let retained = call!(cuGraphRetainUserObject(graph, object, 1, 0));
            retained.and(call!(cuUserObjectRelease(object, 1)))
        }
    }
}
