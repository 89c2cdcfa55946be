//! The [`Device`] trait, what it launches, and the CUDA device.

mod device;
mod launch;

pub use device::{Device, DeviceInfo, MappedMemory, Recording};
pub use launch::{Address, Kernel, KernelSpec, Launch, TensorMap};
