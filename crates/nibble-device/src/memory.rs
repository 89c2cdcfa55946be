//! Device memory with an owner.

use std::sync::Arc;

use anyhow::Result;

use crate::{Address, Device};

/// One allocation; freed on drop.
pub struct Memory {
    device: Arc<dyn Device>,
    pub address: Address,
    pub bytes: usize,
}

impl Memory {
    /// Even an empty one has an address of its own.
    pub fn new(device: &Arc<dyn Device>, bytes: usize) -> Result<Self> {
        Ok(Self { device: device.clone(), address: device.allocate(bytes.max(1))?, bytes })
    }

    /// Memory that no queued work uses, so that another stream can have it at once.
    pub fn idle(device: &Arc<dyn Device>, bytes: usize) -> Result<Self> {
        Ok(Self { device: device.clone(), address: device.streams()?.allocate_idle(bytes)?, bytes })
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // Freeing fails only on a device that is lost, which the next call on it reports.
        let _ = self.device.free(self.address);
    }
}
