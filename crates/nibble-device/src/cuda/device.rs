//! A GPU as a [`Device`].

use std::sync::atomic::AtomicI64;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, slice};

use anyhow::{Context as _, Result, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::context::{Context, Event, Pinned};
use super::driver::{self, GpuSummary, Version};
use super::graph::{self, Recorded};
use super::kernel::Gpu;
use super::memory::Memory;
use super::products::Products;
use super::queued::{INLINE_BYTES, QueuedCopies};
use super::transfer::Staging;
use super::{Nvrtc, lock};
use crate::blas::Blas;
use crate::cache::Variant;
use crate::pool::Backing;
use crate::{
    Address, Device, DeviceInfo, Download, Kernel, KernelOrigin, KernelSpec, Launch, MappedMemory, Recording, Streams,
    TensorMap,
};

pub struct CudaDevice {
    pub(super) gpu: &'static Gpu,
    nvrtc: &'static Nvrtc,
    memory: Arc<Memory>,
    staging: Staging,
    queued: Arc<QueuedCopies>,
    /// Orders the queue with other streams.
    pub(super) fence: Mutex<Event>,
}

impl CudaDevice {
    pub fn open(summary: &GpuSummary, version: Version, nvrtc: &'static Nvrtc) -> Result<Self> {
        let device = driver::handle(summary.ordinal)?;
        let attribute = |attribute| driver::attribute(device, attribute);
        let info = DeviceInfo {
            name: summary.name.clone(),
            driver: format!("CUDA {version}"),
            arch: summary.arch,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_per_block: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            shared_per_multiprocessor: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
            // Kilohertz times bits, twice a cycle.
            memory_bytes_per_ns: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?
                * attribute(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?
                / 4_000_000,
            warpgroup_mma: summary.arch == 90,
            cluster_stores: summary.arch == 90 && nvrtc.version.at_least(12, 1),
            cooperates: attribute(Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0
                && version.at_least(12, 3)
                && nvrtc.version.at_least(12, 1),
        };
        let context = Context::new(device, version)?;
        let gpu = Gpu { context, info, kernels: Default::default(), products: Default::default() };
        let gpu: &Gpu = Box::leak(Box::new(gpu));
        let memory = Memory::new(&gpu.context, summary.memory_bytes / 8);
        let fence = Mutex::new(Event::new(&gpu.context, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?);
        Ok(Self {
            gpu,
            nvrtc,
            memory,
            staging: Staging::new(&gpu.context),
            queued: QueuedCopies::new(&gpu.context),
            fence,
        })
    }

    /// Calls `enqueue` with the context current, unless it has no bytes to move.
    fn transfer(&self, bytes: usize, enqueue: impl FnOnce(sys::CUstream) -> Result<()>) -> Result<()> {
        let _bound = self.gpu.context.bind()?;
        if bytes == 0 { Ok(()) } else { enqueue(self.gpu.context.queue()) }
    }
}

impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.gpu.info
    }

    fn shortcoming(&self) -> Option<String> {
        self.nvrtc.shortcoming()
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.memory.allocate(bytes)
    }

    fn free(&self, address: Address) -> Result<()> {
        self.memory.free(address)
    }

    fn trim(&self) -> Result<()> {
        self.staging.trim();
        self.queued.trim();
        self.memory.trim()
    }

    fn free_bytes(&self) -> Result<usize> {
        self.memory.trim()?;
        self.gpu.context.free_bytes()
    }

    fn allocate_mapped(&self, words: usize) -> Result<Box<dyn MappedMemory>> {
        let memory = Pinned::new(&self.gpu.context, words.saturating_mul(8))?;
        // SAFETY: the allocation has this many words.
        unsafe { ptr::write_bytes(memory.start().cast::<i64>(), 0, words) };
        Ok(Box::new(Mapped { memory, words }))
    }

    fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        self.staging.upload(&[(to, from)])
    }

    fn upload_all(&self, copies: &[(Address, &[u8])]) -> Result<()> {
        self.staging.upload(copies)
    }

    fn download(&self, to: &mut [u8], from: Address) -> Result<()> {
        self.staging.download(&mut [(to, from)])
    }

    fn download_all(&self, copies: &mut [(&mut [u8], Address)]) -> Result<()> {
        self.staging.download(copies)
    }

    fn queue_upload(&self, to: Address, from: &[u8]) -> Result<()> {
        if from.len() > INLINE_BYTES {
            return self.queued.upload(to, from);
        }
        // The caller may have pinned its memory, and the driver would then read that later.
        let pageable = from.to_vec();
        // SAFETY: the driver checks device addresses, and has read pageable memory when it returns.
        self.transfer(from.len(), |queue| unsafe {
            call!(cuMemcpyHtoDAsync_v2(to, pageable.as_ptr().cast(), pageable.len(), queue))
        })
    }

    fn queue_download(&self, from: Address, bytes: usize) -> Result<Download> {
        self.queued.download(from, bytes)
    }

    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the driver checks device addresses.
        self.transfer(bytes, |queue| unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, queue)) })
    }

    fn zero(&self, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the driver checks device addresses.
        self.transfer(bytes, |queue| unsafe { call!(cuMemsetD8Async(to, 0, bytes, queue)) })
    }

    fn compile(&self, specs: &[&KernelSpec], arch: u32, origin: &KernelOrigin) -> Result<Vec<Kernel>> {
        let own = self.gpu.info.arch;
        ensure!(arch <= own, "an sm_{own} GPU cannot run kernels written for sm_{arch}");
        let folder = origin.cache_dir.join(Nvrtc::target(own));
        self.gpu.kernels.find_or_load(specs, arch, &origin.sources, |spec| {
            let cubin = self.nvrtc.fetch(Variant::new(spec, arch), own, &origin.sources, &folder)?;
            let _turn = self.gpu.context.between_steps();
            let loaded = self.gpu.context.beside_captures(|| self.gpu.load(&spec.name, &cubin));
            loaded.with_context(|| format!("kernel {} cannot be loaded", spec.name))
        })
    }

    fn compiles_ahead(&self) -> bool {
        true
    }

    fn encode_tensor_map(&self, base: Address, map: &TensorMap) -> Result<[u8; 128]> {
        #[repr(C, align(128))]
        struct Encoded([u8; 128]);
        let (_bound, mut encoded) = (self.gpu.context.bind()?, Encoded([0; 128]));
        use sys::{CUtensorMapDataType::*, CUtensorMapSwizzle::*};
        let (element, swizzle) = if map.swizzled {
            (CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_SWIZZLE_128B)
        } else {
            (CU_TENSOR_MAP_DATA_TYPE_UINT64, CU_TENSOR_MAP_SWIZZLE_NONE)
        };
        // SAFETY: the result has a tensor map's size and alignment, and each array is long enough for the rank.
        unsafe {
            call!(cuTensorMapEncodeTiled(
                (&raw mut encoded).cast(),
                element,
                map.dims.len() as u32,
                base as *mut _,
                map.dims.as_ptr(),
                map.strides.as_ptr(),
                map.tile.as_ptr(),
                [1; 3].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        }
        .with_context(|| format!("{map:?} at {base:#x} cannot be encoded"))?;
        Ok(encoded.0)
    }

    fn blas(&self) -> Result<&dyn Blas> {
        static OPENING: Mutex<()> = Mutex::new(());
        let _opening = lock(&OPENING);
        if self.gpu.products.get().is_none() {
            let products = Products::open(&self.gpu.context)?;
            self.gpu.products.get_or_init(|| products);
        }
        Ok(self)
    }

    fn streams(&self) -> Result<&dyn Streams> {
        Ok(self)
    }

    fn launch(&self, launches: &[Launch]) -> Result<()> {
        let (_bound, _turn) = (self.gpu.context.bind()?, self.gpu.context.without_loading());
        launches.iter().try_for_each(|launch| self.gpu.launch(self.gpu.context.queue(), launch, true))
    }

    fn launch_timed(&self, launches: &[Launch]) -> Result<Vec<Duration>> {
        graph::time_spans(&self.gpu.context, launches.len(), |index, stream| {
            self.gpu.launch(stream, &launches[index], false)
        })
    }

    fn record(&self, launches: &[Launch]) -> Result<Box<dyn Recording>> {
        Ok(Box::new(Recorded::new(self.gpu, launches)?))
    }

    fn records_overlap(&self) -> bool {
        self.gpu.context.has_programmatic_edges()
    }

    fn synchronize(&self) -> Result<()> {
        self.gpu.context.synchronize()
    }
}

struct Mapped {
    memory: Pinned,
    words: usize,
}

impl MappedMemory for Mapped {
    fn address(&self) -> Address {
        self.memory.device_address
    }

    fn words(&self) -> &[AtomicI64] {
        // SAFETY: the allocation has this many aligned, initialised words.
        unsafe { slice::from_raw_parts(self.memory.start().cast(), self.words) }
    }
}
