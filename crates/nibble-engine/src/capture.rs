//! Runs inside a graph that the caller is recording, and the memory that such a graph keeps alive.

use std::sync::{Arc, Mutex, Weak};

use anyhow::{Error, Result, anyhow};
use nibble_device::{Address, Device, Launch, Memory, Stream};

use crate::lock;

/// What the callers' graphs held until they were destroyed. It cannot be dropped on the thread that learns of that.
static RELEASED: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());

/// Frees what destroyed graphs have left.
pub(crate) fn collect_released() {
    let released = std::mem::take(&mut *lock(&RELEASED));
    drop(released);
}

/// A capture that the caller has begun on a stream.
#[derive(Clone)]
pub struct Capture {
    device: Arc<dyn Device>,
    pub stream: Stream,
}

impl Capture {
    pub(crate) fn of(device: &Arc<dyn Device>, stream: Stream) -> Result<Option<Self>> {
        Ok(device.streams()?.is_capturing(stream)?.then(|| Self { device: device.clone(), stream }))
    }

    /// The error for something that a graph cannot hold.
    pub fn refusal(problem: &str, cure: &str) -> Error {
        anyhow!("the run is inside a CUDA graph capture, where {problem}; {cure}")
    }

    /// Memory that lasts at least as long as the graph.
    pub fn allocate(&self, bytes: usize) -> Result<Arc<Memory>> {
        let memory = Arc::new(Memory::idle(&self.device, bytes)?);
        self.pin(memory.clone())?;
        Ok(memory)
    }

    /// Keeps `held` for as long as the graph.
    pub(crate) fn pin(&self, held: impl Send + 'static) -> Result<()> {
        self.device.streams()?.on_release(self.stream, Box::new(|| lock(&RELEASED).push(Box::new(held))))
    }

    pub(crate) fn add(&self, launches: &[Launch]) -> Result<()> {
        self.device.streams()?.capture(self.stream, launches)
    }
}

/// The arenas of a session that the caller's graphs hold. They never move, and graphs share one if it is large enough.
#[derive(Default)]
pub(crate) struct PinnedArenas(Vec<(Weak<Memory>, usize)>);

impl PinnedArenas {
    pub fn bytes(&self) -> usize {
        self.0.iter().filter(|(arena, _)| arena.strong_count() > 0).map(|(_, bytes)| bytes).sum()
    }

    /// `admit` may refuse the bytes that all of them would take with a new one.
    pub fn fit(&mut self, capture: &Capture, bytes: usize, admit: impl FnOnce(usize) -> Result<()>) -> Result<Address> {
        if bytes == 0 {
            return Ok(0);
        }
        self.0.retain(|(arena, _)| arena.strong_count() > 0);
        let roomy = self.0.iter().filter(|(_, room)| *room >= bytes).min_by_key(|(_, room)| *room);
        if let Some(arena) = roomy.and_then(|(arena, _)| arena.upgrade()) {
            let address = arena.address;
            return capture.pin(arena).map(|()| address);
        }
        admit(self.bytes() + bytes)?;
        let arena = capture.allocate(bytes)?;
        self.0.push((Arc::downgrade(&arena), bytes));
        Ok(arena.address)
    }
}
