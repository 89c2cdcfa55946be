//! Runs a list of launches exactly once: by replaying a recorded graph where it can, and eagerly otherwise.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nibble_device::{Device, Kernel, Launch, Recording};
use rustc_hash::FxHasher;

use crate::binding::{Binding, copy_launch};

/// How one step ran.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Outcome {
    pub captured: bool,
    pub replayed: bool,
    pub patches: u64,
    pub invalidations: u64,
    /// Why the step ran eagerly although it should not have.
    pub fallback: Option<Arc<str>>,
}

struct Recorded {
    recording: Box<dyn Recording>,
    /// What the recording holds now, and the binding's version when that was last made sure.
    launches: Vec<Launch>,
    version: u64,
}

/// A sequence of kernels that has run but has no recording.
struct Candidate {
    /// A collision only makes a recording come a step early or late.
    hash: u64,
    /// Why recording failed, and the steps left until the next attempt.
    failure: Option<(Arc<str>, u32)>,
}

pub(crate) struct Recordings {
    capacity: usize,
    fail_capture: bool,
    /// Both hold the most recently used first.
    recorded: Vec<Recorded>,
    candidates: VecDeque<Candidate>,
}

impl Recordings {
    const CANDIDATES: usize = 64;
    /// The cause of a failure may pass, as a lack of memory does, but an attempt costs as much as many steps.
    const STEPS_BETWEEN_ATTEMPTS: u32 = 256;

    pub fn new(capacity: usize, fail_capture: bool) -> Self {
        Self { capacity, fail_capture, recorded: Vec::new(), candidates: VecDeque::new() }
    }

    pub fn run(&mut self, device: &dyn Device, binding: &Binding) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        outcome.replayed = self.recorded.first().is_some_and(|recorded| recorded.version == binding.version)
            || self.prepare(device, binding, &mut outcome);
        if outcome.replayed {
            // A replay that fails may have run in part, so there is no second try.
            self.recorded[0].recording.replay()?;
        } else {
            device.launch(&binding.launches)?;
        }
        Ok(outcome)
    }

    /// Puts a recording of these launches in front, if one is due and can be had.
    fn prepare(&mut self, device: &dyn Device, binding: &Binding, outcome: &mut Outcome) -> bool {
        let (launches, version) = (&binding.launches, binding.version);
        let serves =
            |old: &Recorded| old.amended_by(binding).is_some() || sequence(&old.launches).eq(sequence(launches));
        if let Some(index) = self.recorded.iter().position(serves) {
            self.recorded[..=index].rotate_right(1);
            let Err(error) = self.recorded[0].patch(binding, outcome) else { return true };
            self.recorded.remove(0);
            outcome.invalidations += 1;
            outcome.fallback = Some(format!("{error:#}").into());
            return false;
        }

        let mut hasher = FxHasher::default();
        sequence(launches).for_each(|launch| launch.hash(&mut hasher));
        let hash = hasher.finish();
        let seen = self.candidates.iter().position(|candidate| candidate.hash == hash);
        let failure = match seen.and_then(|index| self.candidates.remove(index)) {
            None => None,
            Some(Candidate { failure: Some((reason, wait @ 1..)), .. }) => Some((reason, wait - 1)),
            Some(_) => match self.record(device, launches, version, outcome) {
                Ok(()) => return true,
                Err(error) => Some((format!("{error:#}").into(), Self::STEPS_BETWEEN_ATTEMPTS)),
            },
        };
        outcome.fallback = failure.as_ref().map(|(reason, _)| reason.clone());
        self.candidates.truncate(Self::CANDIDATES - 1);
        self.candidates.push_front(Candidate { hash, failure });
        false
    }

    fn record(&mut self, device: &dyn Device, launches: &[Launch], version: u64, outcome: &mut Outcome) -> Result<()> {
        ensure!(!self.fail_capture, "recording failed because the option fail_capture is set");
        let recording = device.record(launches).context("recording failed")?;
        outcome.captured = true;
        if self.recorded.len() == self.capacity {
            self.recorded.pop();
            outcome.invalidations += 1;
        }
        self.recorded.insert(0, Recorded { recording, launches: launches.to_vec(), version });
        Ok(())
    }
}

impl Recorded {
    /// The only launches in which the binding may differ, if that is known without comparing them all.
    fn amended_by<'a>(&self, binding: &'a Binding) -> Option<&'a [usize]> {
        binding.amended().filter(|_| self.version + 1 == binding.version)
    }

    fn patch(&mut self, binding: &Binding, outcome: &mut Outcome) -> Result<()> {
        let amended = self.amended_by(binding);
        let mut patch_one = |index: usize| -> Result<()> {
            let (old, new) = (&mut self.launches[index], &binding.launches[index]);
            if old != new {
                self.recording.patch(index, new).context("patching failed")?;
                copy_launch(old, new);
                outcome.patches += 1;
            }
            Ok(())
        };
        match amended {
            Some(indices) => indices.iter().copied().try_for_each(&mut patch_one)?,
            None => (0..binding.launches.len()).try_for_each(&mut patch_one)?,
        }
        self.version = binding.version;
        Ok(())
    }
}

/// What a patch cannot change. That includes a library call's addresses, so new ones get a recording of their own.
fn sequence(launches: &[Launch]) -> impl Iterator<Item = (Kernel, bool, Option<&[u8]>)> {
    launches
        .iter()
        .map(|launch| (launch.kernel, launch.overlap, launch.kernel.library_index().map(|_| &*launch.params)))
}
