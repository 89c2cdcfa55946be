//! Device memory for ONNX Runtime's tensors. The device does the pooling.

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, anyhow};
use nibble_device::Address;
use ort_sys::{OrtAllocator, OrtAllocatorType, OrtDeviceMemoryType, OrtMemoryInfo, OrtMemoryInfoDeviceType};

use crate::abi::VERSION;
use crate::api::{catch, ort, warn_without_logger};
use crate::devices::{Offer, VENDOR_ID};

/// `Alloc` can only return null, and ONNX Runtime goes on to make a tensor of that. The reason waits here until the
/// tensor is used.
static LAST_FAILURE: Mutex<Option<String>> = Mutex::new(None);

/// One per device, for the life of the process: tensors may outlive every session and the registration itself.
#[repr(C)]
pub struct Allocator {
    base: OrtAllocator,
    pub memory_info: *const OrtMemoryInfo,
    pub offer: Offer,
}

impl Allocator {
    pub fn new(offer: Offer) -> Result<Self> {
        let base = OrtAllocator {
            version: VERSION,
            Alloc: Some(allocate),
            Free: Some(free),
            Info: Some(info),
            Reserve: Some(reserve),
            GetStats: None,
            AllocOnStream: None,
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
        Ok(Self { base, memory_info, offer })
    }
}

/// The address of a tensor's data, or why it has none.
#[inline]
pub fn address_of(data: *const u8, empty: bool) -> Result<Address> {
    if data.is_null() && !empty {
        let failure = LAST_FAILURE.lock().unwrap_or_else(PoisonError::into_inner).clone();
        return Err(anyhow!("a tensor has no memory: {}", failure.as_deref().unwrap_or("its address is null")));
    }
    Ok(data as Address)
}

unsafe extern "system" fn allocate(this: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    // SAFETY: `this` is the first field of an `Allocator`.
    let offer = unsafe { &(*this.cast::<Allocator>()).offer };
    let address = catch(|| offer.open()?.allocate(bytes.max(1))).unwrap_or_else(|error| {
        *LAST_FAILURE.lock().unwrap_or_else(PoisonError::into_inner) = Some(format!("{error:#}"));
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
    let offer = unsafe { &(*this.cast::<Allocator>()).offer };
    if !data.is_null()
        && let Err(error) = catch(|| offer.open()?.free(data as Address))
    {
        warn_without_logger(&format!("cannot free a tensor: {error:#}"));
    }
}

unsafe extern "system" fn info(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: `this` is the first field of an `Allocator`.
    unsafe { (*this.cast::<Allocator>()).memory_info }
}
