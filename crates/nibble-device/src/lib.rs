//! The [`Device`] trait, what it launches, and the CUDA device.

pub mod background;
pub mod blas;
pub mod cache;
pub mod cuda;
mod device;
mod launch;
mod memory;
pub mod pool;
pub mod sources;
mod stream;
pub mod table;
pub mod tuner;

pub use device::{Device, DeviceInfo, Download, MappedMemory, Recording};
pub use launch::{Address, Kernel, KernelSpec, Launch, TensorMap};
pub use memory::Memory;
pub use sources::{KernelOrigin, Sources};
pub use stream::{Stream, Streams};
