//! The threads that help with a new plan. They sleep between plans, since starting them would take as long as they save.

use std::sync::{Mutex, OnceLock};

use nibble_device::table::cores;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::lock;

/// With the caller's.
const MOST_THREADS: usize = 8;

#[derive(Default)]
pub(crate) struct Helpers {
    /// Started by the first work that is shared. `None` if no threads can be had.
    pool: OnceLock<Option<ThreadPool>>,
}

impl Helpers {
    /// How many threads can work at once, the caller's included.
    pub fn threads() -> usize {
        cores().min(MOST_THREADS)
    }

    /// Calls both, at once if another thread can be had.
    pub fn join<T>(&self, other: impl FnOnce() + Send, own: impl FnOnce() -> T) -> T {
        let other = Mutex::new(Some(other));
        let take_other = || {
            let taken = lock(&other).take();
            taken.into_iter().for_each(|other| other());
        };
        self.beside(1, take_other, || (own(), take_other()).0)
    }

    /// Calls `own`, and meanwhile `help` on up to this many other threads. `own` must be able to do without them.
    pub fn beside<T>(&self, threads: usize, help: impl Fn() + Sync, own: impl FnOnce() -> T) -> T {
        let start = || ThreadPoolBuilder::new().num_threads(Self::threads() - 1).thread_name(|_| "nibble-plan".into());
        match self.pool.get_or_init(|| (Self::threads() > 1).then(|| start().build().ok()).flatten()) {
            Some(pool) => pool.in_place_scope(|scope| {
                (0..threads).for_each(|_| scope.spawn(|_| help()));
                own()
            }),
            None => own(),
        }
    }

    /// Leaves `work` to a helper, if a plan has needed any, and does not wait for it.
    pub fn offer(&self, work: fn()) {
        self.pool.get().into_iter().flatten().for_each(|pool| pool.spawn(work));
    }
}

/// What one thread makes, if anything, and others wait for.
pub(crate) struct Awaited<T>(OnceLock<Option<T>>);

/// The maker's side. Dropping it unkept, as after an error or a panic, tells the others that nothing will come.
pub(crate) struct Promise<'a, T>(&'a Awaited<T>);

impl<T> Default for Awaited<T> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<T> Awaited<T> {
    pub fn promise(&self) -> Promise<'_, T> {
        Promise(self)
    }

    pub fn is_due(&self) -> bool {
        self.0.get().is_none()
    }

    pub fn wait(&self) -> Option<&T> {
        self.0.wait().as_ref()
    }
}

impl<'a, T> Promise<'a, T> {
    pub fn keep(self, value: Option<T>) -> Option<&'a T> {
        self.0.0.get_or_init(|| value).as_ref()
    }
}

impl<T> Drop for Promise<'_, T> {
    fn drop(&mut self) {
        self.0.0.get_or_init(|| None);
    }
}
