//! The streams of other libraries. The device keeps its one queue, and events tie that to them.

use anyhow::Result;
use serde::Serialize;

use crate::{Address, Launch};

/// A `cudaStream_t`. Whoever names one vouches that it is alive whenever it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Stream(pub usize);

pub trait Streams {
    /// Refuses a stream of another device.
    fn check(&self, stream: Stream) -> Result<()>;
    /// Makes the queue's later work wait for the stream's work so far. The stream is not being captured.
    fn follow(&self, stream: Stream) -> Result<()>;
    /// Makes the stream's later work wait for the queue's work so far. The stream is not being captured.
    fn precede(&self, stream: Stream) -> Result<()>;
    /// Waits for every stream of the device.
    fn synchronize_all(&self) -> Result<()>;

    /// Whether the stream's owner is recording it as a graph. Only then may the calls below be made.
    fn is_capturing(&self, stream: Stream) -> Result<bool>;
    /// Adds the launches to the graph.
    fn capture(&self, stream: Stream, launches: &[Launch]) -> Result<()>;
    /// As [`crate::Device::allocate`], but allowed during a capture, and no queued work still uses the memory.
    fn allocate_idle(&self, bytes: usize) -> Result<Address>;
    /// Has `release` called when the graph and its copies are gone and no replay is running. That may be on any thread,
    /// where the device must not be used.
    fn on_release(&self, stream: Stream, release: Box<dyn FnOnce() + Send>) -> Result<()>;
}
