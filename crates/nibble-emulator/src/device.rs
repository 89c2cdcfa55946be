//! The emulator as a [`Device`]. Every call does its work before it returns.

use std::sync::atomic::AtomicI64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{ptr, slice};

use anyhow::{Result, anyhow, bail, ensure};
use nibble_device::cache::Variant;
use nibble_device::table::{KernelTable, check_patch, cores};
use nibble_device::{
    Address, Device, DeviceInfo, Kernel, KernelOrigin, KernelSpec, Launch, MappedMemory, Recording, TensorMap,
};

use crate::compiler::{Compiler, HostKernel};
use crate::grid::{self, Worker};
use crate::memory::Memory;
use crate::stacks::{MAX_WORKERS, Stacks};
use crate::{cards, trap};

pub struct Emulator(Arc<Machine>);

struct Machine {
    info: DeviceInfo,
    compiler: Compiler,
    kernels: KernelTable<HostKernel>,
    /// Holding this lock is a turn in the device's queue.
    state: Mutex<State>,
}

struct State {
    memory: Memory,
    workers: Vec<Worker>,
}

impl Emulator {
    /// At most one may be alive.
    pub fn new() -> Result<Self> {
        ensure!(
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"),
            "the emulator needs a CPU with AVX2, FMA and F16C, and this one lacks some. Use a GPU or another machine"
        );
        let info = cards::presented()?;
        let compiler = Compiler::find()?;
        // SAFETY: each worker gets its own number, and there is no other emulator.
        let worker = |number| Worker::new(unsafe { Stacks::new(number) }?, info.shared_per_block);
        let workers = (0..cores().max(info.multiprocessors).min(MAX_WORKERS)).map(worker).collect::<Result<_>>()?;
        trap::install()?;
        let state = Mutex::new(State { memory: Memory::new(), workers });
        Ok(Self(Arc::new(Machine { info, compiler, kernels: KernelTable::default(), state })))
    }
}

impl Machine {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check(&self, launch: &Launch) -> Result<Arc<HostKernel>> {
        let kernel = self.kernels.get(launch.kernel)?;
        kernel.signature.check(launch, &self.info)?;
        Ok(kernel)
    }

    fn run(&self, launches: &[Launch]) -> Result<Vec<Duration>> {
        let State { memory, workers } = &mut *self.state();
        let run = |launch| {
            let (kernel, start) = (self.check(launch)?, Instant::now());
            grid::run(workers, &kernel, launch, memory).map_err(|e| anyhow!("kernel {}: {e:#}", kernel.variant))?;
            Ok(start.elapsed())
        };
        launches.iter().map(run).collect()
    }

    /// Calls `access` in its turn, if it has bytes to move and each range of them lies in one allocation.
    fn access(&self, call: &str, addresses: &[Address], bytes: usize, access: impl FnOnce()) -> Result<()> {
        if bytes > 0 {
            let state = self.state();
            addresses.iter().try_for_each(|&address| state.memory.find(call, address, bytes).map(drop))?;
            access();
        }
        Ok(())
    }
}

impl Device for Emulator {
    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.0.state().memory.allocate(bytes)
    }

    fn free(&self, address: Address) -> Result<()> {
        self.0.state().memory.free(address)
    }

    fn allocate_mapped(&self, words: usize) -> Result<Box<dyn MappedMemory>> {
        let bytes = words.saturating_mul(8);
        let mapped = Mapped { machine: self.0.clone(), address: self.allocate(bytes)?, words };
        self.zero(mapped.address, bytes)?;
        Ok(Box::new(mapped))
    }

    fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: `access` checks the range.
        self.0.access("an upload", &[to], from.len(), || unsafe { ptr::copy(from.as_ptr(), to as _, from.len()) })
    }

    fn download(&self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: `access` checks the range.
        self.0.access("a download", &[from], to.len(), || unsafe { ptr::copy(from as _, to.as_mut_ptr(), to.len()) })
    }

    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        ensure!(to == from || to.abs_diff(from) >= bytes as u64, "the two ranges of a copy of {bytes} bytes overlap");
        // SAFETY: `access` checks both ranges.
        self.0.access("a copy", &[to, from], bytes, || unsafe { ptr::copy(from as *const u8, to as _, bytes) })
    }

    fn zero(&self, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: `access` checks the range.
        self.0.access("a clearing", &[to], bytes, || unsafe { ptr::write_bytes(to as *mut u8, 0, bytes) })
    }

    fn compile(&self, specs: &[&KernelSpec], arch: u32, origin: &KernelOrigin) -> Result<Vec<Kernel>> {
        ensure!(arch <= self.0.info.arch, "the emulator cannot run kernels written for sm_{arch}");
        let folder = origin.cache_dir.join("emulator");
        self.0.kernels.find_or_load(specs, arch, &origin.sources, |spec| {
            self.0.compiler.load(Variant::new(spec, arch), &origin.sources, &folder)
        })
    }

    fn encode_tensor_map(&self, _: Address, _: &TensorMap) -> Result<[u8; 128]> {
        bail!("the emulator has no tensor maps")
    }

    fn launch(&self, launches: &[Launch]) -> Result<()> {
        self.0.run(launches).map(drop)
    }

    fn launch_timed(&self, launches: &[Launch]) -> Result<Vec<Duration>> {
        self.0.run(launches)
    }

    fn record(&self, launches: &[Launch]) -> Result<Box<dyn Recording>> {
        launches.iter().try_for_each(|launch| self.0.check(launch).map(drop))?;
        Ok(Box::new(Recorded { machine: self.0.clone(), launches: launches.to_vec() }))
    }

    fn synchronize(&self) -> Result<()> {
        drop(self.0.state());
        Ok(())
    }
}

struct Recorded {
    machine: Arc<Machine>,
    launches: Vec<Launch>,
}

impl Recording for Recorded {
    fn patch(&mut self, index: usize, launch: &Launch) -> Result<()> {
        check_patch(self.launches.get(index).map(|old| (old.kernel, old.overlap)), index, launch)?;
        self.machine.check(launch)?;
        self.launches[index].clone_from(launch);
        Ok(())
    }

    fn replay(&mut self) -> Result<()> {
        self.machine.run(&self.launches).map(drop)
    }
}

struct Mapped {
    machine: Arc<Machine>,
    address: Address,
    words: usize,
}

impl MappedMemory for Mapped {
    fn address(&self) -> Address {
        self.address
    }

    fn words(&self) -> &[AtomicI64] {
        // SAFETY: the allocation has this many aligned words and lives until `drop`.
        unsafe { slice::from_raw_parts(self.address as *const AtomicI64, self.words) }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // This fails only if the memory is gone already.
        let _ = self.machine.state().memory.free(self.address);
    }
}
