//! Runs a list of launches exactly once: by replaying a recorded graph where it can, and eagerly otherwise.
//!
//! A sequence of kernels is recorded when it comes twice in a row, or comes back with the same shapes. Prompts of
//! different lengths do neither. Their graphs would cost more to make and patch than they save, and would push out
//! those of the decode steps.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use anyhow::{Context, Error, Result, ensure};
use nibble_device::{Device, Kernel, Launch, Recording};
use rustc_hash::{FxBuildHasher, FxHasher};

use crate::binding::{Binding, copy_launch};
use crate::plan::PlanKey;
use crate::stopwatch::Stopwatch;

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
    /// When it was last used.
    step: u64,
    /// The first step that waits for it to be instantiated.
    ripe_at: u64,
}

/// A sequence of kernels that has run but has no recording.
struct Candidate {
    /// A collision only makes a recording come a step early or late.
    hash: u64,
    /// When it last ran.
    step: u64,
    /// Hashes of its last few shapes, the newest first.
    shapes: [u64; 8],
    /// Why recording failed, and the steps left until the next attempt.
    failure: Option<(Arc<str>, u32)>,
}

pub(crate) struct Recordings {
    capacity: usize,
    fail_capture: bool,
    steps: u64,
    /// Both hold the most recently used first.
    recorded: Vec<Recorded>,
    candidates: VecDeque<Candidate>,
}

impl Recordings {
    const CANDIDATES: usize = 64;
    /// Recording this many launches would hold a step up, as would patching four times as many. The step then runs eagerly,
    /// and the work is done meanwhile.
    const LONG: usize = 64;
    /// The cause of a failure may pass, as a lack of memory does, but an attempt costs as much as many steps.
    const STEPS_BETWEEN_ATTEMPTS: u32 = 256;

    pub fn new(capacity: usize, fail_capture: bool) -> Self {
        Self { capacity, fail_capture, steps: 0, recorded: Vec::new(), candidates: VecDeque::new() }
    }

    /// A step `is_new` if no earlier one has had its tokens.
    pub fn run(
        &mut self,
        device: &dyn Device,
        binding: &Binding,
        key: &PlanKey,
        is_new: bool,
        stopwatch: &mut Stopwatch,
    ) -> Result<Outcome> {
        self.steps += 1;
        let mut outcome = Outcome::default();
        let found = self.bring_forward(binding);
        let due = !found && self.is_due(binding, key, &mut outcome);
        let is_far = found && self.recorded[0].is_far_from(binding, self.steps);
        let defers = is_far || (due && binding.launches.len() >= Self::LONG);
        let is_unripe = found && self.recorded[0].ripe_at > self.steps;
        if is_unripe {
            self.recorded[0].step = self.steps;
        }
        let has_graph = !defers && !is_unripe && (found || (due && self.record(device, binding, &mut outcome)));
        outcome.replayed = has_graph && self.make_ready(binding, &mut outcome);
        stopwatch.lap(|seconds| &mut seconds.graph);
        if outcome.replayed {
            // A replay that fails may have run in part, so there is no second try.
            self.recorded[0].recording.replay()?;
        } else {
            device.launch(&binding.launches)?;
        }
        stopwatch.lap(|seconds| &mut seconds.launch);
        // Such a step seldom comes again, and patching for it can outlast a short prompt.
        if defers && !is_unripe && !(found && is_new) {
            _ = if found { self.make_ready(binding, &mut outcome) } else { self.record(device, binding, &mut outcome) };
            stopwatch.lap(|seconds| &mut seconds.graph);
        }
        Ok(outcome)
    }

    /// Makes the launches' graph ready for a replay, and runs nothing.
    pub fn prepare(&mut self, device: &dyn Device, binding: &Binding) -> Outcome {
        let mut outcome = Outcome::default();
        if self.bring_forward(binding) || self.record(device, binding, &mut outcome) {
            self.make_ready(binding, &mut outcome);
        }
        outcome
    }

    /// Puts a recording of these launches in front, if there is one.
    fn bring_forward(&mut self, binding: &Binding) -> bool {
        let serves = |old: &Recorded| {
            old.version == binding.version
                || old.amended_by(binding).is_some()
                || (old.launches.len() == binding.launches.len()
                    && sequence(&old.launches).eq(sequence(&binding.launches)))
        };
        self.recorded.iter().position(serves).map(|index| self.recorded[..=index].rotate_right(1)).is_some()
    }

    /// Makes the recording in front hold these launches, or throws it away.
    fn make_ready(&mut self, binding: &Binding, outcome: &mut Outcome) -> bool {
        (self.recorded[0].step, self.recorded[0].ripe_at) = (self.steps, 0);
        if let Err(error) = self.recorded[0].recording.finish() {
            self.note_failure(binding, &error.context("recording failed"), outcome);
        } else if let Err(error) = self.recorded[0].patch(binding, outcome) {
            outcome.fallback = Some(format!("{error:#}").into());
        } else {
            return true;
        }
        self.recorded.remove(0);
        outcome.invalidations += 1;
        false
    }

    /// Takes note of launches that have no recording, and says whether they should get one now.
    fn is_due(&mut self, binding: &Binding, key: &PlanKey, outcome: &mut Outcome) -> bool {
        let (hash, step, shape) = (hash_of(&binding.launches), self.steps, FxBuildHasher.hash_one(key));
        let (mut shapes, failure) = match self.take_candidate(hash) {
            None => ([0; 8], None),
            Some(Candidate { shapes, failure: Some((reason, wait @ 1..)), .. }) => (shapes, Some((reason, wait - 1))),
            Some(last) if last.step + 1 < step && !last.shapes.contains(&shape) => (last.shapes, None),
            Some(_) => return true,
        };
        shapes.rotate_right(1);
        shapes[0] = shape;
        outcome.fallback = failure.as_ref().map(|(reason, _)| reason.clone());
        self.add_candidate(Candidate { hash, step, shapes, failure });
        false
    }

    /// Puts a new recording in front, if one can be had.
    fn record(&mut self, device: &dyn Device, binding: &Binding, outcome: &mut Outcome) -> bool {
        let attempt = || {
            ensure!(!self.fail_capture, "recording failed because the option fail_capture is set");
            device.record(&binding.launches).context("recording failed")
        };
        let Ok(recording) = attempt().inspect_err(|error| self.note_failure(binding, error, outcome)) else {
            return false;
        };
        outcome.captured = true;
        if self.recorded.len() == self.capacity {
            self.recorded.pop();
            outcome.invalidations += 1;
        }
        let (launches, version) = (binding.launches.clone(), binding.version);
        // Instantiating a graph that is very long takes longer than its step.
        let ripe_at = self.steps + if launches.len() >= 4 * Self::LONG { 2 } else { 0 };
        self.recorded.insert(0, Recorded { recording, launches, version, step: self.steps, ripe_at });
        true
    }

    fn note_failure(&mut self, binding: &Binding, error: &Error, outcome: &mut Outcome) {
        let (hash, reason) = (hash_of(&binding.launches), Arc::<str>::from(format!("{error:#}")));
        outcome.fallback = Some(reason.clone());
        self.take_candidate(hash);
        let failure = Some((reason, Self::STEPS_BETWEEN_ATTEMPTS));
        self.add_candidate(Candidate { hash, step: self.steps, shapes: [0; 8], failure });
    }

    fn take_candidate(&mut self, hash: u64) -> Option<Candidate> {
        self.candidates.remove(self.candidates.iter().position(|candidate| candidate.hash == hash)?)
    }

    fn add_candidate(&mut self, candidate: Candidate) {
        self.candidates.truncate(Self::CANDIDATES - 1);
        self.candidates.push_front(candidate);
    }
}

impl Recorded {
    /// The only launches in which the binding may differ, if that is known without comparing them all.
    fn amended_by<'a>(&self, binding: &'a Binding) -> Option<&'a [usize]> {
        binding.amended().filter(|_| self.version + 1 == binding.version)
    }

    /// Whether it comes back into use, and many launches differ. A shape that changes at every step is patched at once,
    /// as that takes the host less time than launching and patching.
    fn is_far_from(&self, binding: &Binding, step: u64) -> bool {
        let differing = self.launches.iter().zip(&binding.launches).filter(|(old, new)| old != new);
        self.version != binding.version && self.step + 1 < step && differing.count() >= 4 * Recordings::LONG
    }

    fn patch(&mut self, binding: &Binding, outcome: &mut Outcome) -> Result<()> {
        if self.version == binding.version {
            return Ok(());
        }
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

fn hash_of(launches: &[Launch]) -> u64 {
    let mut hasher = FxHasher::default();
    sequence(launches).for_each(|launch| launch.hash(&mut hasher));
    hasher.finish()
}

/// What a patch cannot change. That includes a library call's addresses, so new ones get a recording of their own.
fn sequence(launches: &[Launch]) -> impl Iterator<Item = (Kernel, bool, Option<&[u8]>)> {
    launches
        .iter()
        .map(|launch| (launch.kernel, launch.overlap, launch.kernel.library_index().map(|_| &*launch.params)))
}
