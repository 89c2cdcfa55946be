//! Registration, and the factory that offers devices and makes a provider for each session.

use std::ffi::{CStr, c_char};
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use nibble_engine::{GRAPHS_ALIAS, STREAM_OPTION};
use ort_sys::{
    OrtAllocator, OrtApiBase, OrtCustomOpDomain, OrtEpDevice, OrtErrorCode, OrtHardwareDevice, OrtHardwareDeviceType,
    OrtKeyValuePairs, OrtLogger, OrtMemoryInfo, OrtSessionOptions, OrtStatusPtr,
};

use crate::abi::{OrtDataTransferImpl, OrtEp, OrtEpFactory, VERSION};
use crate::allocator::Allocator;
use crate::api::{self, Logger, c_string, catch, check, guard, ort, result_of, runtime, slice, text};
use crate::borrower::Borrower;
use crate::custom_ops::create_domain;
use crate::devices::{Offer, VENDOR_ID};
use crate::memcpy::create_registry;
use crate::provider::{Identity, Provider};
use crate::transfer::{Location, Transfer};
use crate::{CUDA_NAME, NAME, PRIVATE_NAME, heap, lock};

/// ONNX Runtime's name for a GPU's ordinal, in device metadata and among provider options.
const DEVICE_ID: &str = "device_id";
/// The metadata by which Python's `providers=[(name, {"device_id": 1})]` finds the device.
const CUDA_DEVICE_ID: &str = "cuda_device_id";

/// Why the last registration offered no device, or a measurement since then failed. Otherwise empty.
pub static LAST_ERROR: Mutex<String> = Mutex::new(String::new());

/// Never freed: sessions and tensors may outlive the registration.
#[repr(C)]
struct Factory {
    base: OrtEpFactory,
    allocators: &'static [Allocator],
    transfer: &'static Transfer,
    identity: Identity,
    domain: *mut OrtCustomOpDomain,
}

/// The entry point that ONNX Runtime calls when the library is registered.
///
/// # Safety
/// The arguments are as `CreateEpApiFactoriesFn` describes them.
#[unsafe(no_mangle)]
unsafe extern "system" fn CreateEpFactories(
    registered_name: *const c_char,
    base: *const OrtApiBase,
    _logger: *const OrtLogger,
    factories: *mut *mut OrtEpFactory,
    capacity: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    let result = catch(|| {
        ensure!(capacity > 0, "ONNX Runtime left no room for a factory");
        heap::keep_freed_memory();
        // SAFETY: by this function's conditions.
        unsafe {
            api::connect(&*base)?;
            let name = match text(registered_name) {
                given if given == CUDA_NAME.to_string_lossy() => CUDA_NAME,
                given if given.starts_with(&*PRIVATE_NAME.to_string_lossy()) => PRIVATE_NAME,
                _ => NAME,
            };
            *factories = Box::into_raw(Box::new(Factory::new(name)?)).cast();
            *count = 1;
        }
        Ok(())
    });
    let reason = result.as_ref().err().map(|error| format!("{error:#}"));
    *lock(&LAST_ERROR) = reason.unwrap_or_default();
    let Err(error) = result else { return OrtStatusPtr::default() };
    // SAFETY: `CreateStatus` is in version 1 of the table, so this works even if the runtime is too old. Only that field
    // is read.
    unsafe { ((*((*base).GetApi)(1)).CreateStatus)(OrtErrorCode::ORT_FAIL, api::message(&error).as_ptr()) }
}

#[unsafe(no_mangle)]
extern "system" fn ReleaseEpFactory(_: *mut OrtEpFactory) -> OrtStatusPtr {
    OrtStatusPtr::default()
}

impl Factory {
    fn new(name: &'static CStr) -> Result<Self> {
        let base = OrtEpFactory {
            ort_version_supported: VERSION,
            GetName: provider_name,
            GetVendor: vendor,
            GetSupportedDevices: supported_devices,
            CreateEp: create_ep,
            ReleaseEp: release_ep,
            GetVendorId: vendor_id,
            GetVersion: version,
            ValidateCompiledModelCompatibilityInfo: None,
            CreateAllocator: create_allocator,
            ReleaseAllocator: release_allocator,
            CreateDataTransfer: create_data_transfer,
            IsStreamAware: is_stream_aware,
            streams_and_imports: [None; 3],
            GetNumCustomOpDomains: count_domains,
            GetCustomOpDomains: list_domains,
            graphics_interop: [None; 2],
        };
        let allocator = |offer| Allocator::new(offer, (name == CUDA_NAME).then(Borrower::default));
        let allocators = Offer::all()?.into_iter().map(allocator).collect::<Result<Vec<_>>>()?.leak();
        let transfer = &*Box::leak(Box::new(Transfer::new(allocators)));
        let identity = Identity { name, kernels: create_registry(name, transfer)? };
        Ok(Self { base, allocators, transfer, identity, domain: create_domain()? })
    }

    /// The device for a session that was given `listed`: the one that the option `device_id` names, or else the first.
    fn choose(&self, listed: &[String], options: &mut Vec<(String, String)>) -> Result<&'static Allocator> {
        let wanted = options.iter().position(|(key, _)| key == DEVICE_ID).map(|index| options.remove(index).1);
        if let Some(wanted) = wanted.as_ref().filter(|wanted| !listed.contains(wanted)) {
            bail!("bad value '{wanted}' for the option {DEVICE_ID}: the session was given {}", listed.join(", "));
        }
        let id = wanted.as_ref().or(listed.first()).context("the session was given no device")?;
        let found = self.allocators.iter().find(|allocator| allocator.offer.ordinal.to_string() == *id);
        found.context("the session was given an unknown device")
    }
}

unsafe extern "system" fn provider_name(this: *const OrtEpFactory) -> *const c_char {
    // SAFETY: `this` is the first field of a `Factory`.
    unsafe { (*this.cast::<Factory>()).identity.name.as_ptr() }
}

extern "system" fn vendor(_: *const OrtEpFactory) -> *const c_char {
    c"Nibble".as_ptr()
}

extern "system" fn vendor_id(_: *const OrtEpFactory) -> u32 {
    VENDOR_ID
}

extern "system" fn version(_: *const OrtEpFactory) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

extern "system" fn is_stream_aware(_: *const OrtEpFactory) -> bool {
    false
}

unsafe extern "system" fn count_domains(_: *mut OrtEpFactory, count: *mut usize) -> OrtStatusPtr {
    // SAFETY: `count` is where the result goes.
    unsafe { *count = 1 };
    OrtStatusPtr::default()
}

unsafe extern "system" fn list_domains(
    this: *mut OrtEpFactory,
    domains: *mut *mut OrtCustomOpDomain,
    capacity: usize,
) -> OrtStatusPtr {
    if capacity > 0 {
        // SAFETY: `this` is the first field of a `Factory`, and `domains` has room for one.
        unsafe { *domains = (*this.cast::<Factory>()).domain };
    }
    OrtStatusPtr::default()
}

/// Ignores the hardware that ONNX Runtime found: it misses GPUs in containers, and does not know CUDA's ordinals.
unsafe extern "system" fn supported_devices(
    this: *mut OrtEpFactory,
    _found: *const *const OrtHardwareDevice,
    _found_count: usize,
    devices: *mut *mut OrtEpDevice,
    capacity: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: `this` is the first field of a `Factory`, and `devices` has room for `capacity`.
    guard(|| unsafe {
        *count = 0;
        for allocator in (*this.cast::<Factory>()).allocators.iter().take(capacity) {
            *devices.add(*count) = create_device(this, allocator)?;
            *count += 1;
        }
        Ok(())
    })
}

fn create_device(factory: *mut OrtEpFactory, allocator: &'static Allocator) -> Result<*mut OrtEpDevice> {
    let (api, ep, gpu) = (runtime().api, runtime().ep, OrtHardwareDeviceType::OrtHardwareDeviceType_GPU);
    let mut metadata = null_mut();
    // SAFETY: the metadata is copied. The factory, the hardware device and the memory info are never freed.
    unsafe {
        (api.CreateKeyValuePairs)(&mut metadata);
        let ordinal = &allocator.offer.ordinal.to_string();
        for (key, value) in [(DEVICE_ID, ordinal), (CUDA_DEVICE_ID, ordinal), ("name", &allocator.offer.name)] {
            (api.AddKeyValuePair)(metadata, c_string(key).as_ptr(), c_string(value).as_ptr());
        }
        let device = result_of(|out| (ep.CreateHardwareDevice)(gpu, VENDOR_ID, 0, c"NVIDIA".as_ptr(), metadata, out))
            .and_then(|hardware| result_of(|out| (ep.CreateEpDevice)(factory, hardware, metadata, null(), out)));
        (api.ReleaseKeyValuePairs)(metadata);
        let device = device?;
        check((ep.EpDevice_AddAllocatorInfo)(device, allocator.memory_info))?;
        Ok(device)
    }
}

unsafe extern "system" fn create_ep(
    this: *mut OrtEpFactory,
    _devices: *const *const OrtHardwareDevice,
    metadata: *const *const OrtKeyValuePairs,
    count: usize,
    session_options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    provider: *mut *mut OrtEp,
) -> OrtStatusPtr {
    // SAFETY: `this` is the first field of a `Factory`, `metadata` has `count` entries, and the session owns the logger.
    guard(|| unsafe {
        let key = c_string(DEVICE_ID);
        let device_id = |&pairs| text((runtime().api.GetKeyValue)(pairs, key.as_ptr()));
        let listed: Vec<String> = slice(metadata, count).iter().map(device_id).collect();
        let this = &*this.cast::<Factory>();
        let mut options = provider_options(this.identity.name, &config_entries(session_options)?);
        let allocator = this.choose(&listed, &mut options);
        *provider =
            Box::into_raw(Box::new(Provider::new(this.identity, allocator, &options, Logger::new(logger)))).cast();
        Ok(())
    })
}

/// The options that a session's entries hold for a provider of this name.
fn provider_options(name: &CStr, entries: &[(String, String)]) -> Vec<(String, String)> {
    let prefix =
        if name == CUDA_NAME { "ep.cuda.".into() } else { format!("ep.{}.", name.to_string_lossy().to_lowercase()) };
    let own = |(key, value): &(String, String)| Some((key.strip_prefix(&prefix)?.to_owned(), value.clone()));
    let mut options: Vec<_> = entries.iter().filter_map(own).collect();
    if name == CUDA_NAME {
        // For onnxruntime-genai, whose exports all turn it off, it says whether the inputs keep their shapes.
        options.retain(|(key, _)| key != GRAPHS_ALIAS);
    }
    // onnxruntime-genai names its stream without a prefix.
    if options.iter().all(|(key, _)| key != STREAM_OPTION) {
        options.extend(entries.iter().find(|(key, _)| key == STREAM_OPTION).cloned());
    }
    options
}

/// # Safety
/// `session_options` is valid.
unsafe fn config_entries(session_options: *const OrtSessionOptions) -> Result<Vec<(String, String)>> {
    let (mut keys, mut values, mut count) = (null(), null(), 0);
    // SAFETY: the strings are copied before their owner is released.
    unsafe {
        let entries = ort!(GetSessionOptionsConfigEntries(session_options) => _)?;
        (runtime().api.GetKeyValuePairs)(entries, &mut keys, &mut values, &mut count);
        let pairs = slice(keys, count).iter().zip(slice(values, count));
        let copies = pairs.map(|(&key, &value)| (text(key), text(value))).collect();
        (runtime().api.ReleaseKeyValuePairs)(entries);
        Ok(copies)
    }
}

unsafe extern "system" fn release_ep(_: *mut OrtEpFactory, provider: *mut OrtEp) {
    // SAFETY: `provider` came from `create_ep` and is released once.
    let provider = unsafe { Box::from_raw(provider.cast::<Provider>()) };
    for error in catch(|| Ok(provider.finish())).unwrap_or_else(|panic| vec![panic]) {
        api::warn_without_logger(&format!("{error:#}"));
    }
    heap::give_back();
}

unsafe extern "system" fn create_allocator(
    this: *mut OrtEpFactory,
    memory_info: *const OrtMemoryInfo,
    _options: *const OrtKeyValuePairs,
    allocator: *mut *mut OrtAllocator,
) -> OrtStatusPtr {
    // SAFETY: `this` is the first field of a `Factory`, and an `Allocator` starts with an `OrtAllocator`.
    guard(|| unsafe {
        let memory = (runtime().ep.MemoryInfo_GetMemoryDevice)(memory_info);
        let Some(Location::Device(own)) = (*this.cast::<Factory>()).transfer.locate(memory) else {
            bail!("an allocator was asked for memory that is not a device's");
        };
        *allocator = std::ptr::from_ref(own).cast_mut().cast();
        Ok(())
    })
}

extern "system" fn release_allocator(_: *mut OrtEpFactory, _: *mut OrtAllocator) {}

unsafe extern "system" fn create_data_transfer(
    this: *mut OrtEpFactory,
    transfer: *mut *mut OrtDataTransferImpl,
) -> OrtStatusPtr {
    // SAFETY: `this` is the first field of a `Factory`, and a `Transfer` starts with an `OrtDataTransferImpl`.
    unsafe { *transfer = std::ptr::from_ref((*this.cast::<Factory>()).transfer).cast_mut().cast() };
    OrtStatusPtr::default()
}
