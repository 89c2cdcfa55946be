//! A step that goes through ONNX Runtime only once. Its checks of names and shapes are most of the host's time in a step.

use std::ffi::c_int;

use anyhow::Result;

use super::{Binding, Queue, RunMode, Session};

/// A binding whose tensors stay.
pub(crate) struct Repeatable {
    binding: Binding,
    queue: Queue,
    session: u64,
    id: c_int,
    is_kept: bool,
}

impl Repeatable {
    /// No other live one of the session may have this `id`.
    pub fn new(session: &Session, queue: &Queue, binding: Binding, id: usize) -> Result<Self> {
        Ok(Self { binding, queue: queue.clone(), session: session.number()?, id: id.try_into()?, is_kept: false })
    }

    pub fn binding(&self) -> &Binding {
        &self.binding
    }

    /// Returns once the step is in the device's queue.
    pub fn run(&mut self) -> Result<()> {
        // SAFETY: the binding holds the tensors that its first run had, and cannot have been changed since.
        let repeated = self.is_kept.then(|| unsafe { self.queue.repeat(self.session, self.id) }).flatten();
        repeated.unwrap_or_else(|| self.binding.run_as(RunMode::Queued { keep: self.id }))?;
        self.is_kept = true;
        Ok(())
    }
}
