//! The [`Device`] trait, what it launches, and the CUDA device.

pub mod cache;
mod device;
mod launch;
pub mod sources;
pub mod table;

pub use device::{Device, DeviceInfo, MappedMemory, Recording};
pub use launch::{Address, Kernel, KernelSpec, Launch, TensorMap};
