//! The kernels that a session has compiled.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use nibble_device::{Device, Kernel, KernelSpec};
use rustc_hash::FxHashMap;

/// An index into [`Kernels::names`]. Variants of a kernel share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NameId(pub usize);

pub(crate) struct Kernels {
    device: Arc<dyn Device>,
    arch: u32,
    cache_dir: PathBuf,
    compiled: FxHashMap<KernelSpec, (Kernel, NameId)>,
    pub names: Vec<Arc<str>>,
}

impl Kernels {
    pub fn new(device: Arc<dyn Device>, arch: u32, cache_dir: PathBuf) -> Self {
        Self { device, arch, cache_dir, compiled: FxHashMap::default(), names: Vec::new() }
    }

    /// Compiles the new ones, all in parallel.
    pub fn require<'a>(&mut self, specs: impl Iterator<Item = &'a KernelSpec>) -> Result<()> {
        let mut missing = Vec::new();
        for spec in specs {
            if !self.compiled.contains_key(spec) && !missing.contains(&spec) {
                missing.push(spec);
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        let kernels = self.device.compile(&missing, self.arch, &self.cache_dir)?;
        for (spec, kernel) in missing.into_iter().zip(kernels) {
            let name = self.names.iter().position(|name| **name == spec.name).unwrap_or_else(|| {
                self.names.push(spec.name.as_str().into());
                self.names.len() - 1
            });
            self.compiled.insert(spec.clone(), (kernel, NameId(name)));
        }
        Ok(())
    }

    /// A kernel that was passed to [`Kernels::require`].
    pub fn get(&self, spec: &KernelSpec) -> (Kernel, NameId) {
        self.compiled[spec]
    }
}
