//! Runs compiled graphs.
//!
//! [`claim`] chooses the nodes, and a [`Session`] loads and runs them. A step goes through three stages, and skips each
//! one whose inputs are those of an earlier step:
//!
//! | Stage | From | To |
//! |---|---|---|
//! | `plan`, `drafts`, `layout` | input shapes | launch templates, and a home for every buffer |
//! | `binding` | a plan and the caller's addresses | launches |
//! | `recordings` | launches | a recorded graph, patched where it differs |
//!
//! A plan needs its kernels, which `compiler` makes outside the session's lock, if it can before the step comes.

mod binding;
mod capture;
mod claim;
mod compile;
mod compiler;
mod cuda_options;
mod drafts;
mod faults;
mod forecast;
mod helpers;
mod kernels;
mod known;
mod layout;
mod memory;
mod merging;
mod model;
mod options;
mod overlap;
mod partition;
mod pending;
mod plan;
mod plans;
mod products;
mod profile;
mod program;
mod read_speed;
mod recordings;
mod refusals;
mod session;
mod spare_heap;
mod stand_ins;
mod statistics;
mod stopwatch;
mod template;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use capture::Capture;
pub use claim::{Claim, Declined, claim};
pub use cuda_options::STREAM_OPTION;
pub use options::{GRAPHS_ALIAS, Options, cache_dir};
pub use pending::Ticket;
pub use program::{Arguments, Preparation, RunMode};
pub use read_speed::read_speed;
pub use refusals::declined_by;
pub use session::{Host, ProgramId, Session, live_statistics};

/// Locks even after a panic: every stage marks its state as stale before it changes it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
