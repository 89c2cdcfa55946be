//! A step whose caller has yet to wait for it.
//!
//! ONNX Runtime takes a run's tensors apart after the provider has returned. If the wait comes after that, the device
//! works meanwhile. Another thread may take its turn in between, and must not be handed the step's fault.

use anyhow::{Error, Result};

/// Names a step for [`crate::Session::wait`].
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub struct Ticket(u64);

#[derive(Default)]
pub(crate) struct Pending {
    /// The number of the last ticket, and whether its step is still to be waited for.
    last: u64,
    is_open: bool,
    /// By ticket: what others have found when they waited.
    failures: Vec<(u64, Error)>,
    /// Whether one has had to. The callers then queue twice for each step, so no more tickets are worth giving.
    pub is_contended: bool,
}

impl Pending {
    pub fn open(&mut self) -> Ticket {
        (self.last, self.is_open) = (self.last + 1, true);
        Ticket(self.last)
    }

    /// Calls `wait` on behalf of a step that is still open.
    pub fn settle(&mut self, wait: impl FnOnce() -> Result<()>) {
        if std::mem::take(&mut self.is_open) {
            self.is_contended = true;
            self.failures.extend(wait().err().map(|error| (self.last, error)));
        }
    }

    /// How the ticket's step has ended. Calls `wait` unless another thread has.
    pub fn redeem(&mut self, Ticket(number): Ticket, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        if number == self.last && std::mem::take(&mut self.is_open) {
            return wait();
        }
        let failure = self.failures.iter().position(|failure| failure.0 == number);
        failure.map_or(Ok(()), |index| Err(self.failures.swap_remove(index).1))
    }
}
