//! Runs and copies that take their place in the device's queue. ONNX Runtime's own copies wait until the queue is empty.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use libloading::Library;

use super::Tensor;

/// The plugin's functions for this, which return 0 on success.
#[derive(Clone, Copy)]
pub(super) struct Functions {
    upload: unsafe extern "C" fn(c_int, u64, *const c_void, usize) -> c_int,
    download: unsafe extern "C" fn(c_int, u64, usize, &mut u64) -> c_int,
    await_download: unsafe extern "C" fn(c_int, u64, *mut c_void, usize) -> c_int,
    /// Release 0.2.0 lacks it.
    repeat: Option<unsafe extern "C" fn(u64, c_int) -> c_int>,
    free_memory: extern "C" fn(c_int, &mut usize) -> c_int,
}

impl Functions {
    /// `None` for an older build.
    ///
    /// # Safety
    /// The library is Nibble's plugin, and is never unloaded.
    pub unsafe fn find(library: &Library) -> Option<Self> {
        // SAFETY: the plugin exports these names with these signatures.
        unsafe {
            Some(Self {
                upload: *library.get(b"nibble_queue_upload").ok()?,
                download: *library.get(b"nibble_queue_download").ok()?,
                await_download: *library.get(b"nibble_await_download").ok()?,
                repeat: library.get(b"nibble_queue_repeat").ok().map(|function| *function),
                free_memory: *library.get(b"nibble_free_memory").ok()?,
            })
        }
    }
}

/// One device's queue. Its tensors hold 32-bit words.
#[derive(Clone)]
pub(crate) struct Queue {
    pub(super) functions: Functions,
    pub(super) ordinal: c_int,
    pub(super) last_error: Arc<dyn Fn() -> String + Send + Sync>,
}

/// A copy to the host that has been queued.
pub(crate) struct Download {
    queue: Queue,
    /// `None` once it has been awaited.
    ticket: Option<u64>,
    words: Vec<u32>,
}

impl Queue {
    /// Queues a kept run again. `None` if the plugin is too old for that.
    ///
    /// # Safety
    /// The tensors of the session's run with this id are alive.
    pub(super) unsafe fn repeat(&self, session: u64, id: c_int) -> Option<Result<()>> {
        // SAFETY: by this function's condition.
        Some(self.check(unsafe { self.functions.repeat?(session, id) }, "run the model"))
    }

    pub fn free_memory(&self) -> Result<usize> {
        let mut bytes = 0;
        self.check((self.functions.free_memory)(self.ordinal, &mut bytes), "measure the free memory").map(|()| bytes)
    }

    /// Writes `words` from the tensor's word `first` on, after the steps so far and before later ones.
    pub fn upload(&self, to: &Tensor, first: usize, words: &[u32]) -> Result<()> {
        if words.is_empty() {
            return Ok(());
        }
        let address = to.device_address(4 * first..4 * (first + words.len()));
        // SAFETY: both sides have these bytes, and the host's have been read when the call returns.
        let status = unsafe { (self.functions.upload)(self.ordinal, address, words.as_ptr().cast(), 4 * words.len()) };
        self.check(status, "upload a step")
    }

    /// Reads these words of a tensor as the steps so far leave them.
    pub fn download(&self, from: &Tensor, words: Range<usize>) -> Result<Download> {
        let (address, mut ticket) = (from.device_address(4 * words.start..4 * words.end), 0);
        // SAFETY: the bytes lie within the tensor, and the device frees memory in the order of its queue.
        let status = unsafe { (self.functions.download)(self.ordinal, address, 4 * words.len(), &mut ticket) };
        self.check(status, "download a step")?;
        Ok(Download { queue: self.clone(), ticket: Some(ticket), words: vec![0; words.len()] })
    }

    fn check(&self, status: c_int, action: &str) -> Result<()> {
        ensure!(status == 0, "cannot {action}: {}", (self.last_error)());
        Ok(())
    }
}

impl Download {
    pub fn finish(mut self) -> Result<Vec<u32>> {
        self.wait().map(|()| std::mem::take(&mut self.words))
    }

    fn wait(&mut self) -> Result<()> {
        let (Some(ticket), Self { queue, words, .. }) = (self.ticket.take(), self) else { return Ok(()) };
        // SAFETY: the buffer has the download's size.
        let status = unsafe {
            (queue.functions.await_download)(queue.ordinal, ticket, words.as_mut_ptr().cast(), 4 * words.len())
        };
        queue.check(status, "finish a step")
    }
}

/// The plugin keeps a download's buffer until it is awaited.
impl Drop for Download {
    fn drop(&mut self) {
        // A failure is the device's, and its next use reports that.
        _ = self.wait();
    }
}
