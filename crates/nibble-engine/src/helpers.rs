//! The threads that help with a new plan. They sleep between plans, since starting them would take as long as they save.

use std::sync::OnceLock;

use nibble_device::table::cores;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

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

    /// Calls `own`, and meanwhile `help` on up to this many other threads. `own` must be able to do without them.
    pub fn beside<T>(&self, threads: usize, help: impl Fn() + Sync, own: impl FnOnce() -> T) -> T {
        let start = || ThreadPoolBuilder::new().num_threads(Self::threads() - 1).thread_name(|_| "nibble-plan".into());
        match self.pool.get_or_init(|| start().build().ok()) {
            Some(pool) => pool.in_place_scope(|scope| {
                (0..threads).for_each(|_| scope.spawn(|_| help()));
                own()
            }),
            None => own(),
        }
    }
}
