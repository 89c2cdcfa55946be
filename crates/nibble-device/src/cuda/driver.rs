//! Starts the driver and asks it about GPUs.

use std::ffi::{CStr, c_char, c_int};
use std::{fmt, ptr};

use anyhow::{Result, anyhow, bail, ensure};
use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute as Attribute, CUresult};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuSummary {
    /// What [`super::open`] takes.
    pub ordinal: usize,
    pub name: String,
    /// Compute capability as one number: 80, 89, 90, 120.
    pub arch: u32,
    pub memory_bytes: usize,
    /// As Linux writes it: `0000:3b:00.0`.
    pub pci_bus_id: String,
}

/// A version of CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl Version {
    pub fn at_least(self, major: u32, minor: u32) -> bool {
        self >= Self { major, minor }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

#[inline]
pub fn check(result: CUresult, function: &str) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(result, function)) }
}

#[cold]
fn failure(result: CUresult, function: &str) -> anyhow::Error {
    let mut text = ptr::null();
    // SAFETY: on success the driver points `text` at a static string.
    let text = unsafe {
        let known = sys::cuGetErrorString(result, &mut text) == CUresult::CUDA_SUCCESS && !text.is_null();
        if known { CStr::from_ptr(text) } else { c"unknown error" }
    };
    let hint = if result == CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED { CAPTURING } else { "" };
    anyhow!("{function} failed: {} (CUDA error {}){hint}", text.to_string_lossy(), result as u32)
}

const CAPTURING: &str = ". To record a run, capture the stream that the session has as its user_compute_stream, and \
    open the session and fill its tensors before the capture";

const NO_GPU: &str = "the NVIDIA driver finds no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, and start a \
    container with `--gpus all`";

/// Returns the newest CUDA that the driver supports. cudarc panics on a missing library or function, so this comes
/// before any other call.
pub fn start() -> Result<Version> {
    const CURE: &str = "Install NVIDIA driver 525 or later";
    // SAFETY: loading the driver's library has no conditions.
    let present = unsafe { sys::is_culib_present() };
    ensure!(
        present,
        "no NVIDIA driver: libcuda.so.1 cannot be loaded. {CURE}, or set NIBBLE_DEVICE=emulator to run \
         slowly on the CPU"
    );
    // SAFETY: every driver has this function.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => bail!(NO_GPU),
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            bail!("libcuda.so is the toolkit's stub, not a driver. Take the `stubs` folder out of LD_LIBRARY_PATH")
        }
        result => check(result, "cuInit").map_err(|error| {
            anyhow!("the NVIDIA driver does not start: {error}. Check `nvidia-smi`; an updated driver needs a reboot")
        })?,
    }
    let mut number = 0;
    // SAFETY: the pointer is valid.
    unsafe { call!(cuDriverGetVersion(&mut number))? };
    let version = Version { major: number as u32 / 1000, minor: number as u32 % 1000 / 10 };
    ensure!(
        version.major >= 12,
        "the NVIDIA driver supports only CUDA {version}, but Nibble needs 12 or later. {CURE}"
    );
    Ok(version)
}

/// All GPUs by ordinal, at least one.
pub fn gpus() -> Result<Vec<GpuSummary>> {
    let mut count = 0;
    // SAFETY: the pointer is valid.
    unsafe { call!(cuDeviceGetCount(&mut count))? };
    ensure!(count > 0, NO_GPU);
    (0..count as usize).map(summary).collect()
}

fn summary(ordinal: usize) -> Result<GpuSummary> {
    let device = handle(ordinal)?;
    let (mut name, mut bus, mut memory_bytes) = ([0u8; 256], [0u8; 32], 0);
    // SAFETY: each buffer has room for the length given.
    unsafe {
        call!(cuDeviceGetName(name.as_mut_ptr().cast::<c_char>(), 255, device))?;
        call!(cuDeviceGetPCIBusId(bus.as_mut_ptr().cast::<c_char>(), 31, device))?;
        call!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
    }
    let text = |bytes| CStr::from_bytes_until_nul(bytes).map(|text| text.to_string_lossy().into_owned());
    let major = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let (name, pci_bus_id) = (text(&name)?, text(&bus)?.to_lowercase());
    Ok(GpuSummary { ordinal, name, arch: (10 * major + minor) as u32, memory_bytes, pci_bus_id })
}

pub fn handle(ordinal: usize) -> Result<CUdevice> {
    let mut device = 0;
    // SAFETY: the pointer is valid.
    unsafe { call!(cuDeviceGet(&mut device, ordinal as c_int))? };
    Ok(device)
}

pub fn attribute(device: CUdevice, attribute: Attribute) -> Result<usize> {
    let mut value = 0;
    // SAFETY: the pointer is valid.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device))? };
    Ok(value as usize)
}
