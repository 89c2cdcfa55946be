//! onnxruntime-genai as a user of the allocator between runs.
//!
//! It fills new tensors on its stream at once, and frees tensors that kernels on that stream have yet to read. Any
//! other session of the process may be the last or the next to use that memory, so both ends are ordered with the queue.

use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;
use nibble_device::Device;

use crate::lock;
use crate::run::Runner;

/// Its sessions, which all have its one stream.
#[derive(Default)]
pub struct Borrower(Mutex<Vec<Weak<Runner>>>);

impl Borrower {
    pub fn add(&self, runner: &Arc<Runner>) {
        let mut runners = lock(&self.0);
        runners.retain(|runner| runner.strong_count() > 0);
        runners.push(Arc::downgrade(runner));
    }

    /// A session that vouches for the stream. The one that only provides the allocator never runs, and outlives it.
    fn witness(&self) -> Option<Arc<Runner>> {
        let runners = lock(&self.0);
        runners.iter().filter_map(Weak::upgrade).find(|runner| runner.has_run())
    }

    pub fn after_allocating(&self, device: &dyn Device) -> Result<()> {
        self.witness().map_or_else(|| device.synchronize(), |runner| runner.session.precede_caller())
    }

    pub fn before_freeing(&self) -> Result<()> {
        self.witness().map_or(Ok(()), |runner| runner.session.follow_caller().map(drop))
    }
}
