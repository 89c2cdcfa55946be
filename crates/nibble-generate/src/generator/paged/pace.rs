//! How long steps really take, on this device and with these kernels.
//!
//! What is kept for each kind of step is its time over its [estimate](crate::generator::step_time). That ratio carries
//! over to other lengths of the sequences, and is the best guess for a similar kind that has not run.

use std::collections::{BTreeMap, VecDeque};

/// The median of this many steps counts, so a few that compile, record or wait for the caller do not.
const SAMPLES: usize = 7;
/// A kind that has not run for this many steps is forgotten. If it was measured at a bad time, it gets another chance.
const MEMORY_STEPS: u64 = 4096;

/// Steps that take about equally long.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Kind {
    /// With the padding.
    pub tokens: usize,
    pub has_drafts: bool,
}

/// The latest ratios of a measured time to an estimated one.
#[derive(Default)]
pub(super) struct Ratios {
    latest: VecDeque<f64>,
    median: Option<f64>,
}

impl Ratios {
    pub fn note(&mut self, ratio: f64) {
        self.latest.truncate(SAMPLES - 1);
        self.latest.push_front(ratio);
        let mut sorted = Vec::from(self.latest.clone());
        sorted.sort_by(f64::total_cmp);
        self.median = (sorted.len() == SAMPLES).then(|| sorted[SAMPLES / 2]);
    }

    /// `None` until there are enough.
    pub fn median(&self) -> Option<f64> {
        self.median
    }
}

#[derive(Default)]
pub(super) struct Pace {
    /// Each with the number of its last step.
    kinds: BTreeMap<Kind, (Ratios, u64)>,
    steps: u64,
}

impl Pace {
    pub fn note(&mut self, kind: Kind, ratio: f64) {
        self.steps += 1;
        let (ratios, last) = self.kinds.entry(kind).or_default();
        ratios.note(ratio);
        *last = self.steps;
        self.kinds.retain(|_, (_, last)| self.steps - *last < MEMORY_STEPS);
    }

    pub fn measured(&self, kind: Kind) -> Option<f64> {
        self.kinds.get(&kind)?.0.median()
    }

    /// The ratio of this kind, or else that of the nearest one below it that is known.
    pub fn ratio(&self, kind: Kind) -> f64 {
        self.kinds.range(..=kind).rev().find_map(|(_, (ratios, _))| ratios.median()).unwrap_or(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Kind = Kind { tokens: 1, has_drafts: false };
    const FOUR: Kind = Kind { tokens: 4, has_drafts: true };
    const EIGHT: Kind = Kind { tokens: 8, has_drafts: true };

    #[test]
    fn a_few_slow_steps_do_not_count_and_a_lasting_change_does() {
        let mut pace = Pace::default();
        for ratio in [900.0, 5.0, 4.0, 2.0, 2.0, 2.0, 2.0] {
            assert_eq!((pace.measured(PLAIN), pace.ratio(PLAIN)), (None, 1.0));
            pace.note(PLAIN, ratio);
        }
        assert_eq!(pace.measured(PLAIN), Some(2.0));
        (0..4).for_each(|_| pace.note(PLAIN, 3.0));
        assert_eq!(pace.measured(PLAIN), Some(3.0));
    }

    #[test]
    fn a_kind_that_has_not_run_lately_is_taken_for_the_one_below() {
        let mut pace = Pace::default();
        (0..SAMPLES).for_each(|_| pace.note(PLAIN, 2.0));
        assert_eq!([FOUR, EIGHT].map(|kind| pace.ratio(kind)), [2.0, 2.0]);
        (0..SAMPLES).for_each(|_| pace.note(FOUR, 5.0));
        assert_eq!([PLAIN, FOUR, EIGHT].map(|kind| pace.ratio(kind)), [2.0, 5.0, 5.0]);
        (0..MEMORY_STEPS).for_each(|_| pace.note(PLAIN, 2.0));
        assert_eq!((pace.measured(FOUR), pace.ratio(FOUR)), (None, 2.0));
    }
}
