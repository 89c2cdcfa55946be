//! What a session has done so far. Counting touches no strings; names are put in when the statistics are read.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

use crate::binding::Origin;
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
    kernels: Vec<(Name, u64)>,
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
    pub fn add_step(&mut self, replayed: bool, origins: &[Origin], names: &[Name]) {
        self.replays += u64::from(replayed);
        self.eager_steps += u64::from(!replayed);
        self.kernels.extend(names[self.kernels.len()..].iter().map(|name| (name.clone(), 0)));
        origins.iter().for_each(|origin| self.kernels[origin.name.0].1 += 1);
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

/// Counts launches twice: by the kernels' names, and by their sources, which tell apart kernels of one name.
fn serialize_launched<S: Serializer>(kernels: &[(Name, u64)], serializer: S) -> Result<S::Ok, S::Error> {
    let (mut by_name, mut by_source) = (BTreeMap::<&str, u64>::new(), BTreeMap::new());
    for (Name { kernel, source }, count) in kernels.iter().filter(|(_, count)| *count > 0) {
        *by_name.entry(kernel).or_default() += count;
        if !source.is_empty() {
            *by_source.entry(*source).or_default() += count;
        }
    }
    serializer.collect_map([("kernels", by_name), ("kernel_sources", by_source)])
}
