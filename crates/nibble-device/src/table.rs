//! What every device knows about its compiled kernels.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};
use std::thread;

use anyhow::{Context, Result, ensure};

use crate::{DeviceInfo, Kernel, KernelSpec, Launch, Sources};

/// The most bytes that a kernel's `Params` may have. Most kernels stay within 4 KiB, which any driver takes.
pub const MAX_PARAMS: usize = 32_764;

/// What a kernel demands of its launches.
pub struct Signature {
    pub name: String,
    /// The size and alignment of `Params`, where the device can tell.
    pub params: Option<(usize, usize)>,
    pub max_threads: u32,
    /// What it declares with `NIBBLE_SHARED_BYTES`, or 0.
    pub shared_bytes: u32,
    /// Whether it declares `NIBBLE_COOPERATIVE`.
    pub cooperative: bool,
}

impl Signature {
    /// The shared memory that a block of this launch gets.
    #[inline]
    pub fn shared_bytes_of(&self, launch: &Launch) -> u32 {
        self.shared_bytes.max(launch.shared_bytes)
    }

    pub fn check(&self, launch: &Launch, device: &DeviceInfo) -> Result<()> {
        let Self { name, params, max_threads, .. } = self;
        let (Launch { grid, threads, .. }, shared_bytes) = (launch, self.shared_bytes_of(launch));
        let given = launch.params.len();
        ensure!(given <= MAX_PARAMS, "kernel {name} is given {given} bytes of parameters; the limit is {MAX_PARAMS}");
        if let Some((size, alignment)) = *params {
            ensure!(
                given.next_multiple_of(alignment) >= size && given <= size,
                "kernel {name} is given {given} bytes of parameters, but its Params has {size}"
            );
        }
        ensure!(
            threads.is_multiple_of(32) && (32..=*max_threads).contains(threads),
            "kernel {name} is launched with {threads} threads, but takes whole warps of up to {max_threads} threads"
        );
        ensure!(
            grid.iter().zip([i32::MAX as u32, 65535, 65535]).all(|(extent, limit)| (1..=limit).contains(extent)),
            "kernel {name} is launched with the grid {grid:?}, which is empty or too large"
        );
        ensure!(
            shared_bytes as usize <= device.shared_per_block,
            "kernel {name} asks for {shared_bytes} bytes of shared memory, but a block can have {}",
            device.shared_per_block
        );
        ensure!(
            !self.cooperative || (device.cooperates && *grid == [device.multiprocessors as u32, 1, 1]),
            "kernel {name} is cooperative, and the device cannot run the grid {grid:?} all at once"
        );
        Ok(())
    }
}

/// A launch's parameters, padded with zeros and aligned for any `Params`.
pub struct PaddedParams(Vec<Line>);

#[derive(Clone, Copy)]
#[repr(C, align(128))]
struct Line([u8; 128]);

impl PaddedParams {
    /// `launch` has passed [`Signature::check`].
    #[inline]
    pub fn new(launch: &Launch) -> Self {
        let mut lines = vec![Line([0; 128]); launch.params.len().div_ceil(128).max(1)];
        lines.iter_mut().zip(launch.params.chunks(128)).for_each(|(to, from)| to.0[..from.len()].copy_from_slice(from));
        Self(lines)
    }

    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr().cast()
    }
}

/// Refuses a patch that [`crate::Recording::patch`] does not allow. `recorded` is the kernel and overlap at `index`.
pub fn check_patch(recorded: Option<(Kernel, bool)>, index: usize, launch: &Launch) -> Result<()> {
    let recorded = recorded.with_context(|| format!("the recording has no launch {index} to patch"))?;
    ensure!(recorded == (launch.kernel, launch.overlap), "a patch changes the kernel or overlap of launch {index}");
    ensure!(launch.kernel.library_index().is_none(), "launch {index} calls a library, and cannot be patched");
    Ok(())
}

/// A variant, its architecture and the digest of the sources.
type Key = (KernelSpec, u32, Option<u128>);

#[derive(Default)]
struct Slot {
    kernel: OnceLock<Kernel>,
    /// Held by the one thread that loads the kernel. After a failure the next one tries.
    loading: Mutex<()>,
}

/// Gives out handles for a device's own form of a loaded kernel.
pub struct KernelTable<T> {
    slots: Mutex<HashMap<Key, Arc<Slot>>>,
    loaded: RwLock<Vec<Arc<T>>>,
}

impl<T> Default for KernelTable<T> {
    fn default() -> Self {
        Self { slots: Mutex::default(), loaded: RwLock::default() }
    }
}

impl<T: Send + Sync> KernelTable<T> {
    /// Calls `load`, in parallel, for each spec that is new. Other callers wait only for a kernel that they need too.
    pub fn find_or_load(
        &self,
        specs: &[&KernelSpec],
        arch: u32,
        sources: &Sources,
        load: impl Fn(&KernelSpec) -> Result<T> + Sync,
    ) -> Result<Vec<Kernel>> {
        let slots: Vec<_> = {
            let mut slots = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
            specs.iter().map(|&spec| slots.entry((spec.clone(), arch, sources.digest())).or_default().clone()).collect()
        };
        let is_first = |index: usize| !specs[..index].contains(&specs[index]);
        let missing = (0..specs.len()).filter(|&index| slots[index].kernel.get().is_none() && is_first(index));
        let fill = |&index: &usize| {
            let _loading = slots[index].loading.lock().unwrap_or_else(PoisonError::into_inner);
            if slots[index].kernel.get().is_none() {
                let kernel = Arc::new(load(specs[index])?);
                let mut loaded = self.loaded.write().unwrap_or_else(PoisonError::into_inner);
                slots[index].kernel.get_or_init(|| Kernel(loaded.len()));
                loaded.push(kernel);
            }
            Ok(())
        };
        parallel_map(&missing.collect::<Vec<_>>(), fill).into_iter().collect::<Result<()>>()?;
        Ok(slots.iter().map(|slot| *slot.kernel.get().expect("every slot is filled")).collect())
    }

    pub fn get(&self, kernel: Kernel) -> Result<Arc<T>> {
        let loaded = self.loaded.read().unwrap_or_else(PoisonError::into_inner);
        loaded.get(kernel.0).cloned().with_context(|| format!("{kernel:?} was not compiled by this device"))
    }
}

pub fn cores() -> usize {
    // Asking reads several files.
    static CORES: OnceLock<usize> = OnceLock::new();
    *CORES.get_or_init(|| thread::available_parallelism().map_or(1, usize::from))
}

/// Maps `items` in order, on all cores.
pub fn parallel_map<T: Sync, R: Send>(items: &[T], map: impl Fn(&T) -> R + Sync) -> Vec<R> {
    if items.is_empty() {
        return Vec::new();
    }
    let next = AtomicUsize::new(0);
    let work = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indices.map_while(|index| Some((index, map(items.get(index)?)))).collect::<Vec<_>>()
    };
    let mut results = thread::scope(|scope| {
        // Compilers recurse deeply. A thread that cannot be had leaves its share to the others.
        let spawn = |_| thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..cores().min(items.len())).filter_map(spawn).collect();
        let mut results = work();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|result| result.0);
    results.into_iter().map(|result| result.1).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_variant_is_loaded_once_even_beside_a_failure() {
        let table = KernelTable::default();
        let loads = AtomicUsize::new(0);
        let load = |spec: &KernelSpec| {
            loads.fetch_add(1, Ordering::Relaxed);
            ensure!(spec.name != "bad", "broken");
            Ok(spec.name.clone())
        };
        let [a, b, bad] = ["a", "b", "bad"].map(|name| KernelSpec::new("x.cu", name));
        assert_eq!(table.find_or_load(&[&bad, &a], 80, &Sources::default(), load).unwrap_err().to_string(), "broken");
        let kernels = table.find_or_load(&[&b, &a, &b], 80, &Sources::default(), load).unwrap();
        assert_eq!(kernels.iter().map(|&k| table.get(k).unwrap().to_string()).collect::<Vec<_>>(), ["b", "a", "b"]);
        assert_eq!(loads.load(Ordering::Relaxed), 3);
        assert_ne!(table.find_or_load(&[&a], 90, &Sources::default(), load).unwrap()[0], kernels[1]);
    }

    #[test]
    fn a_slow_kernel_holds_up_no_other() {
        let (table, [slow, quick]) = (KernelTable::default(), ["slow", "quick"].map(|name| KernelSpec::new("x", name)));
        let (barrier, sources) = (std::sync::Barrier::new(2), Sources::default());
        thread::scope(|scope| {
            scope.spawn(|| table.find_or_load(&[&slow], 80, &sources, |_| Ok([barrier.wait(), barrier.wait()].len())));
            barrier.wait();
            assert_eq!(table.find_or_load(&[&quick], 80, &sources, |_| Ok(0)).unwrap(), [Kernel(0)]);
            barrier.wait();
            assert_eq!(table.find_or_load(&[&slow], 80, &sources, |_| unreachable!()).unwrap(), [Kernel(1)]);
        });
    }
}
