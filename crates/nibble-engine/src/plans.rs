//! The plans that a program keeps, and the one from which it derives the next.
//!
//! Prompts have ever new lengths, and the plan of each takes a megabyte. Were those kept, a new plan would get memory
//! that has long left the processor's caches, or that the system has yet to provide. So only the last few
//! of the plans that have served once are kept, and the shapes of the others are remembered.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;

use anyhow::Result;
use nibble_ops::GemmMode;
use rustc_hash::FxBuildHasher;

use crate::helpers::Helpers;
use crate::model::Model;
use crate::plan::{Plan, PlanKey, Resources};
use crate::spare_heap;

struct Kept {
    plan: Arc<Plan>,
    /// Whether its tokens have come in two steps.
    has_recurred: bool,
}

#[derive(Default)]
pub(crate) struct Plans {
    /// The most recently used first.
    recent: Vec<Kept>,
    /// Hashes of the tokens' shapes in the last plans that were made. A collision only keeps a plan for longer.
    earlier_tokens: VecDeque<u64>,
    made: u64,
    /// Whether one for new tokens has been made since the last [`Plans::trim`].
    has_grown: bool,
    pub helpers: Arc<Helpers>,
}

impl Plans {
    const CAPACITY: usize = 64;
    /// Of the plans whose tokens have come only once.
    const MOST_SINGLE: usize = 2;

    pub fn get(&mut self, model: &Model, key: &PlanKey, resources: Resources<'_>) -> Result<&Arc<Plan>> {
        if let Some(index) = self.recent.iter().position(|kept| kept.plan.key == *key) {
            self.recent[index].has_recurred = true;
            self.recent[..=index].rotate_right(1);
        } else {
            self.made += 1;
            let alike = self.alike(key);
            let (base, is_new) = (alike.or(self.recent.first().map(|kept| &*kept.plan)), alike.is_none());
            let plan = Arc::new(Plan::derive(model, key, self.made, base, &self.helpers, resources)?);
            self.has_grown |= is_new;
            let has_recurred = self.note_tokens(key);
            self.make_room(Self::MOST_SINGLE + 1);
            self.recent.insert(0, Kept { plan, has_recurred });
        }
        Ok(&self.recent[0].plan)
    }

    /// Makes the plan of a step that is likely to come. If it does, it meets any failure again.
    pub fn foresee(&mut self, model: &Model, key: &PlanKey, resources: Resources<'_>) {
        // Choosing a library's algorithm would take the device.
        if resources.target.gemm != GemmMode::Tuned {
            _ = self.get(model, key, resources);
        }
    }

    /// Whether [`Plans::get`] has just made this plan, for tokens that had not come before.
    pub fn is_first_of_its_tokens(&self, plan: &Plan) -> bool {
        self.recent.first().is_some_and(|kept| kept.plan.id == plan.id && !kept.has_recurred)
    }

    /// The next plan for such tokens is kept as if they had come before.
    pub fn expect(&mut self, key: &PlanKey) {
        self.note_tokens(key);
    }

    /// A plan that is not kept, and that has nothing in common with the others.
    pub fn apart(&mut self, model: &Model, key: &PlanKey, resources: Resources<'_>) -> Result<Plan> {
        self.made += 1;
        Plan::derive(model, key, self.made, None, &self.helpers, resources)
    }

    /// Makes room for one more, also in the heap. That takes a while, so it is best done while the device is busy.
    pub fn trim(&mut self) {
        self.make_room(Self::MOST_SINGLE);
        if std::mem::take(&mut self.has_grown) {
            self.helpers.offer(spare_heap::touch);
        }
    }

    /// Most nodes follow the tokens, which are the first input, so a plan for as many has most to give to a new one.
    fn alike(&self, key: &PlanKey) -> Option<&Plan> {
        self.recent.iter().map(|kept| &*kept.plan).find(|plan| plan.key.first_shape() == key.first_shape())
    }

    /// Says whether an earlier plan has had tokens of this shape.
    fn note_tokens(&mut self, key: &PlanKey) -> bool {
        let hash = FxBuildHasher.hash_one(key.first_shape());
        let earlier = self.earlier_tokens.iter().position(|&other| other == hash);
        self.earlier_tokens.remove(earlier.unwrap_or(Self::CAPACITY - 1));
        self.earlier_tokens.push_front(hash);
        earlier.is_some()
    }

    /// A growing mask makes a plan a step, so of the others those that have a newer one [`Plans::alike`] go first.
    fn make_room(&mut self, most_single: usize) {
        let mut single = 0;
        self.recent.retain(|kept| {
            single += usize::from(!kept.has_recurred);
            kept.has_recurred || single <= most_single
        });
        if self.recent.len() == Self::CAPACITY {
            let has_newer = |Kept { plan, .. }: &Kept| self.alike(&plan.key).is_some_and(|new| new.id != plan.id);
            // The newest few may be taking turns.
            let spare = self.recent.iter().rposition(has_newer).filter(|&index| index >= Self::CAPACITY / 8);
            self.recent.remove(spare.unwrap_or(Self::CAPACITY - 1));
        }
    }
}
