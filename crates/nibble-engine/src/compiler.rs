//! Compiles a session's kernels, for a step that needs them now and ahead of those that may come.
//!
//! Nothing here takes the session's lock, so steps whose kernels are ready go on meanwhile.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use nibble_device::table::cores;
use nibble_device::{Device, Kernel, KernelOrigin, KernelSpec, background};
use nibble_ops::Call;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Options, lock};

pub(crate) struct Compiler {
    device: Arc<dyn Device>,
    arch: u32,
    origin: KernelOrigin,
    /// By [`Call::kernel`].
    ready: Mutex<FxHashMap<KernelSpec, Kernel>>,
    backlog: Mutex<Backlog>,
}

/// What is to be compiled in the background.
#[derive(Default)]
struct Backlog {
    calls: VecDeque<Call>,
    /// The kernels that have been added, whether they still wait or not.
    added: FxHashSet<KernelSpec>,
    workers: usize,
}

/// The error of a step that cannot be planned before its caller has compiled these: one call for each kernel.
#[derive(Debug, Default)]
pub(crate) struct Uncompiled(pub Vec<Call>);

impl fmt::Display for Uncompiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} kernels are not compiled", self.0.len())
    }
}

impl std::error::Error for Uncompiled {}

impl Compiler {
    /// A compilation takes a few hundred megabytes.
    const MOST_WORKERS: usize = 16;

    pub fn new(device: Arc<dyn Device>, options: &Options) -> Arc<Self> {
        let (arch, origin) = (options.arch, options.kernel_origin());
        Arc::new(Self { device, arch, origin, ready: Mutex::default(), backlog: Mutex::default() })
    }

    pub fn find(&self, spec: &KernelSpec) -> Option<Kernel> {
        lock(&self.ready).get(spec).copied()
    }

    /// Compiles the calls' kernels, all in parallel.
    pub fn compile(&self, calls: &[Call]) -> Result<()> {
        let checked: Vec<_> = calls.iter().map(Call::checked_kernel).collect();
        let kernels = self.device.compile(&Vec::from_iter(&checked), self.arch, &self.origin)?;
        lock(&self.ready).extend(calls.iter().map(|call| call.kernel.clone()).zip(kernels));
        Ok(())
    }

    /// Has the calls' kernels compiled by other threads, in this order.
    pub fn compile_later(self: &Arc<Self>, calls: impl IntoIterator<Item = Call>) {
        let backlog = &mut *lock(&self.backlog);
        for call in calls {
            if call.matmul.is_some() || backlog.added.contains(&call.kernel) {
                continue;
            }
            backlog.added.insert(call.kernel.clone());
            backlog.calls.push_back(call);
            if backlog.workers < cores().min(Self::MOST_WORKERS) {
                // What a thread that cannot be had leaves undone, steps do when they need it.
                let compiler = self.clone();
                backlog.workers += usize::from(background::spawn("nibble-compile", move || compiler.work()).is_ok());
            }
        }
    }

    /// Whether all that was left for later is done.
    pub fn is_idle(&self) -> bool {
        lock(&self.backlog).workers == 0
    }

    /// Forgets the kernels that no thread has begun.
    pub fn drop_backlog(&self) {
        let Backlog { calls, added, .. } = &mut *lock(&self.backlog);
        calls.drain(..).for_each(|call| _ = added.remove(&call.kernel));
    }

    fn work(&self) {
        background::lower_priority();
        let next = || {
            let mut backlog = lock(&self.backlog);
            let call = backlog.calls.pop_front();
            backlog.workers -= usize::from(call.is_none());
            call
        };
        while let Some(call) = next() {
            // The last compilation may have added handlers of its own.
            background::stop_before_other_exit_handlers();
            // A step that needs the kernel meets the same error, and reports it.
            background::unless_exiting(|| self.compile(&[call]).ok());
        }
    }
}
