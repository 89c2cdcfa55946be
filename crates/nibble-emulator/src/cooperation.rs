//! Lets the blocks of a cooperative launch wait for one another. Each runs on a thread of its own.
//!
//! A block whose polls find nothing sleeps until another has got somewhere. If none can, its polls time out.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

pub struct Cooperation {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// Rises whenever a block may have written something.
    round: u64,
    running: usize,
    /// The blocks that have polled in vain in this round.
    stuck: usize,
    failed: bool,
}

pub enum Wakening {
    LookAgain,
    TimedOut,
    AnotherFailed,
}

impl Cooperation {
    pub fn new(blocks: usize) -> Self {
        Self {
            state: Mutex::new(State { round: 0, running: blocks, stuck: 0, failed: false }),
            changed: Condvar::new(),
        }
    }

    pub fn round(&self) -> u64 {
        self.state().round
    }

    /// Tells the others that this block may have written something.
    pub fn announce(&self) {
        self.next_round(&mut self.state());
    }

    /// For a block all of whose polls since `round` began were in vain.
    pub fn sleep(&self, round: u64) -> Wakening {
        let mut state = self.state();
        if state.round == round && !state.failed {
            state.stuck += 1;
            if state.stuck >= state.running {
                return Wakening::TimedOut;
            }
            state =
                self.changed.wait_while(state, |state| state.round == round).unwrap_or_else(PoisonError::into_inner);
        }
        if state.failed { Wakening::AnotherFailed } else { Wakening::LookAgain }
    }

    pub fn leave(&self, failed: bool) {
        let mut state = self.state();
        state.running -= 1;
        state.failed |= failed;
        self.next_round(&mut state);
    }

    fn next_round(&self, state: &mut State) {
        (state.round, state.stuck) = (state.round + 1, 0);
        self.changed.notify_all();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
