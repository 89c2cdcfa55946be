//! What a session has done so far. Counting touches no strings; names are put in when the statistics are read.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Serialize, Serializer};

use crate::binding::Binding;
use crate::kernels::Name;
use crate::products::TunerCounts;
use crate::recordings::Outcome;
use crate::stopwatch::HostSeconds;
use crate::{Declined, Options};

#[derive(Clone, Serialize)]
pub(crate) struct Versions {
    pub name: String,
    pub arch: String,
    pub driver: String,
    pub ort: String,
    pub nibble: &'static str,
}

#[derive(Default, Serialize)]
pub(crate) struct Counts {
    captures: u64,
    replays: u64,
    eager_steps: u64,
    patches: u64,
    fallbacks: u64,
    fallback_reasons: BTreeMap<String, u64>,
    invalidations: u64,
    persistent_steps: u64,
    /// How many steps ran without the one-kernel step, by the reason.
    #[serde(serialize_with = "serialize_reasons")]
    chain_reasons: BTreeMap<Arc<str>, u64>,
    /// The reason that holds for all steps of the session.
    #[serde(skip)]
    needs_chain: Option<Arc<str>>,
    pub caller_captures: u64,
    pub prepared: usize,
    pub stand_in_steps: usize,
    pub host_seconds: HostSeconds,
    pub weight_bytes: usize,
    pub arena_bytes: usize,
    pub pinned_bytes: usize,
    pub declined: Declined,
    pub tuner: TunerCounts,
    /// By `NameId`.
    #[serde(flatten, serialize_with = "serialize_launched")]
    kernels: Vec<KernelCounts>,
}

struct KernelCounts {
    name: Name,
    launches: u64,
    /// How often a phase of the one-kernel step did its work.
    phases: u64,
}

/// The JSON object of one session.
#[derive(Serialize)]
pub(crate) struct Statistics<'a> {
    pub session: u64,
    pub session_tag: Option<&'a str>,
    #[serde(flatten)]
    pub counts: &'a Counts,
    pub options: &'a Options,
    pub device: &'a Versions,
}

impl Counts {
    pub fn new(needs_chain: Option<&str>) -> Self {
        Self { needs_chain: needs_chain.map(Arc::from), ..Self::default() }
    }

    pub fn add_step(&mut self, replayed: bool, binding: &Binding, names: &[Name]) {
        self.replays += u64::from(replayed);
        self.eager_steps += u64::from(!replayed);
        match self.needs_chain.as_ref().or(binding.chain_reason.as_ref()) {
            Some(reason) => *self.chain_reasons.entry(reason.clone()).or_default() += 1,
            None => self.persistent_steps += 1,
        }
        let new = |name: &Name| KernelCounts { name: name.clone(), launches: 0, phases: 0 };
        self.kernels.extend(names[self.kernels.len()..].iter().map(new));
        for origin in &binding.origins {
            self.kernels[origin.name.0].launches += 1;
            origin.phases.iter().flat_map(|phases| &**phases).for_each(|phase| self.kernels[phase.name.0].phases += 1);
        }
    }

    /// Counts what happened to graphs. Returns whether that was the session's first fallback.
    pub fn add_outcome(&mut self, outcome: &Outcome) -> bool {
        self.captures += u64::from(outcome.captured);
        self.patches += outcome.patches;
        self.invalidations += outcome.invalidations;
        let Some(reason) = &outcome.fallback else { return false };
        self.fallbacks += 1;
        *self.fallback_reasons.entry(reason.to_string()).or_default() += 1;
        self.fallbacks == 1
    }
}

fn serialize_reasons<S: Serializer>(reasons: &BTreeMap<Arc<str>, u64>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(reasons.iter().map(|(reason, steps)| (&**reason, steps)))
}

/// Counts twice: launches and phases by the kernels' names, and launches alone by their sources, which tell apart kernels
/// of one name.
fn serialize_launched<S: Serializer>(kernels: &[KernelCounts], serializer: S) -> Result<S::Ok, S::Error> {
    let (mut by_name, mut by_source) = (BTreeMap::<&str, u64>::new(), BTreeMap::new());
    for KernelCounts { name: Name { kernel, source }, launches, phases } in kernels {
        if launches + phases > 0 {
            *by_name.entry(kernel).or_default() += launches + phases;
        }
        if *launches > 0 && !source.is_empty() {
            *by_source.entry(*source).or_default() += launches;
        }
    }
    serializer.collect_map([("kernels", by_name), ("kernel_sources", by_source)])
}
