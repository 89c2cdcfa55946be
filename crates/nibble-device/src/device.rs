//! What the engine needs from a GPU or its emulator.

use std::sync::atomic::AtomicI64;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::blas::Blas;
use crate::{Address, Kernel, KernelOrigin, KernelSpec, Launch, Streams, TensorMap};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    pub name: String,
    pub driver: String,
    /// Compute capability as one number: 80, 89, 90, 120.
    pub arch: u32,
    pub multiprocessors: usize,
    /// The most shared memory that one block may ask for.
    pub shared_per_block: usize,
    /// Shared memory of one multiprocessor. Each resident block takes 1 KiB more than it asks for.
    pub shared_per_multiprocessor: usize,
    /// The memory's peak speed, or 0 if it is unknown.
    pub memory_bytes_per_ns: usize,
    /// Whether `wgmma` and tensor maps are available.
    pub warpgroup_mma: bool,
    /// Whether `st.async` is, which NVRTC 12.0 lacks.
    pub cluster_stores: bool,
    /// Whether a launch with a block for each multiprocessor may be cooperative, and have more than 4 KiB of parameters.
    pub cooperates: bool,
}

/// One device with one queue: launches and copies take effect in the order of the calls. Any thread may call.
pub trait Device: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// What makes it slower than it could be, and the remedy.
    fn shortcoming(&self) -> Option<String> {
        None
    }

    /// Uninitialised memory, aligned to 256 bytes. When none is left, the error gives the bytes needed and free.
    fn allocate(&self, bytes: usize) -> Result<Address>;
    /// Returns memory from [`Device::allocate`] once queued work is done with it.
    fn free(&self, address: Address) -> Result<()>;
    /// Gives back to the system the memory that [`Device::free`] has kept for reuse. May wait for the queue.
    fn trim(&self) -> Result<()> {
        Ok(())
    }
    /// How much more could be allocated. The default suits a device that takes the host's memory and runs small models.
    fn free_bytes(&self) -> Result<usize> {
        Ok(256 << 20)
    }
    /// `words` zeroed 64-bit words of host memory that kernels can write.
    fn allocate_mapped(&self, words: usize) -> Result<Box<dyn MappedMemory>>;

    /// Has read all of `from` when it returns.
    fn upload(&self, to: Address, from: &[u8]) -> Result<()>;
    /// Waits for the queue and fills `to`.
    fn download(&self, to: &mut [u8], from: Address) -> Result<()>;
    /// As [`Device::upload`] for each, and perhaps much faster.
    fn upload_all(&self, copies: &[(Address, &[u8])]) -> Result<()> {
        copies.iter().try_for_each(|&(to, from)| self.upload(to, from))
    }
    /// As [`Device::download`] for each, and perhaps much faster.
    fn download_all(&self, copies: &mut [(&mut [u8], Address)]) -> Result<()> {
        copies.iter_mut().try_for_each(|(to, from)| self.download(to, *from))
    }
    /// As [`Device::upload`], and never waits for queued work.
    fn queue_upload(&self, to: Address, from: &[u8]) -> Result<()> {
        self.upload(to, from)
    }
    /// Puts a download into the queue, and does not wait for it.
    fn queue_download(&self, from: Address, bytes: usize) -> Result<Download> {
        let mut contents = vec![0; bytes];
        self.download(&mut contents, from)?;
        Ok(Box::new(move |to| {
            to.copy_from_slice(&contents);
            Ok(())
        }))
    }
    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()>;
    fn zero(&self, to: Address, bytes: usize) -> Result<()>;

    /// Compiles in parallel, or finds in memory or in the cache. Equal arguments give equal handles.
    ///
    /// Sources see `arch`, at most the device's own, as `NIBBLE_ARCH`.
    fn compile(&self, specs: &[&KernelSpec], arch: u32, origin: &KernelOrigin) -> Result<Vec<Kernel>>;
    /// Whether it pays to compile kernels before they are needed: a compilation takes as long as many steps do.
    fn compiles_ahead(&self) -> bool {
        false
    }
    fn encode_tensor_map(&self, base: Address, map: &TensorMap) -> Result<[u8; 128]>;
    /// The vendor's library, loaded at the first call. The error names the cause and the cure.
    fn blas(&self) -> Result<&dyn Blas> {
        bail!("cuBLASLt runs only on a GPU, and the device is {}", self.info().name)
    }
    fn streams(&self) -> Result<&dyn Streams> {
        bail!("only a GPU has CUDA streams, and the device is {}", self.info().name)
    }

    fn launch(&self, launches: &[Launch]) -> Result<()>;
    /// Runs the launches once, without overlap, and returns the time of each.
    fn launch_timed(&self, launches: &[Launch]) -> Result<Vec<Duration>>;
    /// Records the launches as a graph. Runs nothing.
    fn record(&self, launches: &[Launch]) -> Result<Box<dyn Recording>>;
    /// Whether launches still overlap when they are part of a graph.
    fn records_overlap(&self) -> bool {
        true
    }
    fn synchronize(&self) -> Result<()>;
}

/// Waits for one queued download, though not for later work, and fills a slice of that download's size.
pub type Download = Box<dyn FnOnce(&mut [u8]) -> Result<()> + Send>;

/// A recorded list of launches.
pub trait Recording: Send {
    /// Waits for the part of the work that [`Device::record`] has left to another thread. It comes before any other call.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
    /// Replaces launch `index` by one with the same kernel and overlap. Replays already queued keep the old one.
    fn patch(&mut self, index: usize, launch: &Launch) -> Result<()>;
    fn replay(&mut self) -> Result<()>;
}

/// Host memory that kernels can write; freed on drop.
pub trait MappedMemory: Send + Sync {
    /// Where kernels see it.
    fn address(&self) -> Address;
    fn words(&self) -> &[AtomicI64];
}
