//! Lets a long prompt run before its quickest kernels are compiled.
//!
//! The best tile of a product changes with the number of tokens, and those tiles are half of a decoder's kernels. All
//! have the same bits, so on an empty kernel cache a few that serve every length are compiled first, and stand in.

use nibble_device::cache::compilations;
use rustc_hash::FxHashSet;

use crate::forecast::is_long_prompt;
use crate::model::Model;
use crate::plan::PlanKey;

/// The shapes that have run on stand-ins. One that comes again waits for its own kernels, so that a benchmark which
/// warms up never times a stand-in.
#[derive(Default)]
pub(crate) struct StandIns(FxHashSet<PlanKey>);

impl StandIns {
    /// Whether a step that lacks kernels is to take stand-ins.
    pub fn suit(&self, model: &Model, key: &PlanKey) -> bool {
        // If the disk has had every kernel so far, it likely has these too, and they load at once.
        let (started, _) = compilations();
        started > 0 && is_long_prompt(model, key) && !self.0.contains(key)
    }

    pub fn note(&mut self, key: &PlanKey) {
        self.0.insert(key.clone());
    }

    pub fn steps(&self) -> usize {
        self.0.len()
    }
}
