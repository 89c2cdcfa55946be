//! A [`Device`] that runs the kernel sources on the CPU, and reports the mistakes that a GPU would let pass.
//!
//! The host's C++ compiler builds each kernel against the twins in `kernels/host/`. Each CUDA thread is a fiber.

mod abi;
mod block;
mod cards;
mod compiler;
mod cooperation;
mod copies;
mod device;
mod grid;
mod memory;
mod scheduler;
mod stacks;
mod trap;
mod warp;

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use nibble_device::Device;

/// The process's emulator. `NIBBLE_EMULATOR_GPU` and `NIBBLE_EMULATOR_SMS` set what it claims to be.
pub fn open() -> Result<Arc<dyn Device>> {
    static OPENED: Mutex<Option<Arc<dyn Device>>> = Mutex::new(None);
    let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    match &*opened {
        Some(device) => Ok(device.clone()),
        None => Ok(opened.insert(Arc::new(device::Emulator::new()?)).clone()),
    }
}
