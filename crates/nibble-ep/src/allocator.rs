//! Device memory for ONNX Runtime's tensors. The device does the pooling.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow};
use nibble_device::{Address, Memory};
use ort_sys::{
    OrtAllocator, OrtAllocatorType, OrtDeviceMemoryType, OrtMemoryInfo, OrtMemoryInfoDeviceType, OrtSyncStream,
};

use crate::abi::VERSION;
use crate::api::{catch, ort, runtime, warn_without_logger};
use crate::borrower::Borrower;
use crate::devices::{Offer, VENDOR_ID};
use crate::lock;
use crate::run::with_run;

/// `Alloc` can only return null, and ONNX Runtime goes on to make a tensor of that. The reason waits here until the
/// tensor is used.
static LAST_FAILURE: Mutex<Option<String>> = Mutex::new(None);

/// One per device, for the life of the process: tensors may outlive every session and the registration itself.
#[repr(C)]
pub struct Allocator {
    base: OrtAllocator,
    pub memory_info: *const OrtMemoryInfo,
    pub offer: Offer,
    pub borrower: Option<Borrower>,
    /// Tensors made inside a capture. The graph holds them too, as ONNX Runtime frees some when the run ends.
    captured: Mutex<BTreeMap<Address, Arc<Memory>>>,
}

impl Allocator {
    pub fn new(offer: Offer, borrower: Option<Borrower>) -> Result<Self> {
        let base = OrtAllocator {
            version: VERSION,
            Alloc: Some(allocate),
            Free: Some(free),
            Info: Some(info),
            Reserve: Some(reserve),
            GetStats: None,
            AllocOnStream: Some(allocate_on_stream),
            Shrink: None,
        };
        // This name and alignment make it the memory that clients call "cuda".
        let (name, alignment) = (c"Cuda".as_ptr(), 0);
        let gpu = OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_GPU;
        let (ordinal, kind) = (offer.ordinal.try_into()?, OrtDeviceMemoryType::OrtDeviceMemoryType_DEFAULT);
        let pooled_by_us = OrtAllocatorType::OrtDeviceAllocator;
        // SAFETY: the name is a static C string.
        let memory_info =
            unsafe { ort!(CreateMemoryInfo_V2(name, gpu, VENDOR_ID, ordinal, kind, alignment, pooled_by_us) => _)? };
        Ok(Self { base, memory_info, offer, borrower, captured: Mutex::default() })
    }

    /// `stream` is the one that will use the memory, or null.
    fn allocate(&self, bytes: usize, stream: *mut c_void) -> Result<Address> {
        // ONNX Runtime may not survive a null, and the next step or copy meets the same stream and reports it.
        let capture = with_run(|run| {
            run.has_allocated = true;
            Ok(run.meet(stream).ok().and(run.capture.clone()))
        })?;
        if let Some(capture) = capture.flatten() {
            let memory = capture.allocate(bytes)?;
            let address = memory.address;
            lock(&self.captured).insert(address, memory);
            return Ok(address);
        }
        let device = self.offer.open()?;
        let address = device.allocate(bytes)?;
        let ordered = with_run(|run| run.before_neighbour()).and_then(|in_run| match (in_run, &self.borrower) {
            (None, Some(borrower)) => borrower.after_allocating(&**device),
            _ => Ok(()),
        });
        ordered.or_else(|error| device.free(address).and(Err(error)))?;
        Ok(address)
    }

    fn free(&self, address: Address) -> Result<()> {
        if let (None, Some(borrower)) = (with_run(|run| run.after_neighbour())?, &self.borrower) {
            borrower.before_freeing()?;
        }
        let captured = lock(&self.captured).remove(&address);
        if captured.is_some() { Ok(()) } else { self.offer.open()?.free(address) }
    }
}

/// The address of a tensor's data, or why it has none.
#[inline]
pub fn address_of(data: *const u8, is_empty: impl FnOnce() -> bool) -> Result<Address> {
    if data.is_null() && !is_empty() {
        let failure = lock(&LAST_FAILURE).clone();
        return Err(anyhow!("a tensor has no memory: {}", failure.as_deref().unwrap_or("its address is null")));
    }
    Ok(data as Address)
}

unsafe extern "system" fn allocate(this: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    // SAFETY: the conditions are the same.
    unsafe { allocate_on_stream(this, bytes, null_mut()) }
}

unsafe extern "system" fn allocate_on_stream(
    this: *mut OrtAllocator,
    bytes: usize,
    stream: *mut OrtSyncStream,
) -> *mut c_void {
    // SAFETY: `this` is the first field of an `Allocator`, and the stream is lent for this call.
    let (this, stream) = unsafe {
        (
            &*this.cast::<Allocator>(),
            if stream.is_null() { null_mut() } else { (runtime().api.SyncStream_GetHandle)(stream) },
        )
    };
    let address = catch(|| this.allocate(bytes.max(1), stream)).unwrap_or_else(|error| {
        *lock(&LAST_FAILURE) = Some(format!("{error:#}"));
        0
    });
    address as *mut c_void
}

unsafe extern "system" fn reserve(this: *const OrtAllocator, bytes: usize) -> *mut c_void {
    // SAFETY: `allocate` only reads `this`.
    unsafe { allocate(this.cast_mut(), bytes) }
}

unsafe extern "system" fn free(this: *mut OrtAllocator, data: *mut c_void) {
    // SAFETY: `this` is the first field of an `Allocator`.
    let this = unsafe { &*this.cast::<Allocator>() };
    if !data.is_null()
        && let Err(error) = catch(|| this.free(data as Address))
    {
        warn_without_logger(&format!("cannot free a tensor: {error:#}"));
    }
}

unsafe extern "system" fn info(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: `this` is the first field of an `Allocator`.
    unsafe { (*this.cast::<Allocator>()).memory_info }
}
