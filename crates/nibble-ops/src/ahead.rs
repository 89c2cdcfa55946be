//! Compiles the kernels of a decode step while the weights still load.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use nibble_device::{Device, KernelOrigin, KernelSpec};

/// Collects kernels until one comes again, which means that the first layer is through, and then compiles them together.
#[derive(Default)]
pub(crate) struct CompileAhead {
    specs: Vec<KernelSpec>,
    worker: Option<JoinHandle<Result<()>>>,
}

impl CompileAhead {
    pub fn expect(&mut self, spec: KernelSpec, device: &Arc<dyn Device>, arch: u32, origin: &KernelOrigin) {
        if self.worker.is_some() {
            return;
        }
        if !self.specs.contains(&spec) {
            return self.specs.push(spec);
        }
        let (specs, device, origin) = (std::mem::take(&mut self.specs), device.clone(), origin.clone());
        let compile = move || device.compile(&specs.iter().collect::<Vec<_>>(), arch, &origin).map(drop);
        self.worker = Some(thread::spawn(compile));
    }

    pub fn finish(&mut self) -> Result<()> {
        let join = |worker: JoinHandle<_>| worker.join().map_err(|_| anyhow!("compiling kernels panicked"))?;
        self.worker.take().map_or(Ok(()), join)
    }
}
