//! One loaded graph, and the way of one step through it.

use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use nibble_device::{Address, Device};
use nibble_ops::Target;
use rustc_hash::FxHashMap;

use crate::binding::{Addresses, Binding, Step};
use crate::capture::{Capture, PinnedArenas};
use crate::compiler::{Compiler, Uncompiled};
use crate::faults::Faults;
use crate::forecast::{self, Forecast};
use crate::kernels::Kernels;
use crate::memory::{Arena, Budget};
use crate::model::Model;
use crate::plan::{self, Plan, PlanKey, Resources};
use crate::plans::Plans;
use crate::profile::Profile;
use crate::recordings::{Outcome, Recordings};
use crate::stand_ins::StandIns;
use crate::stopwatch::Stopwatch;
use crate::{Options, known, merging, spare_heap};

/// The caller's tensors for one step, in the order of the graph's inputs and outputs.
///
/// They are row-major, in device memory, and of the types that the graph declares. An empty one may be at any address.
pub trait Arguments {
    fn input(&mut self, index: usize) -> Result<(&[usize], Address)>;
    fn output(&mut self, index: usize, shape: &[usize]) -> Result<Address>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunMode {
    /// Whether the step may be recorded or replayed.
    pub graphs: bool,
    /// Whether to wait for the step. If not, a later step or synchronisation reports its faults.
    pub synchronize: bool,
}

impl RunMode {
    pub const DEFAULT: Self = Self { graphs: true, synchronize: true };
}

/// How much to make ready for steps of some shapes, without running one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preparation {
    /// Starts compiling their kernels, and does not wait for that.
    Kernels,
    /// Makes their kernels, plan, launches and graph, and keeps all that for as long as the session.
    Graph,
}

/// What the programs of a session share.
pub(crate) struct Shared {
    pub device: Arc<dyn Device>,
    pub target: Target,
    pub kernels: Kernels,
    pub faults: Faults,
    pub arena: Arena,
    pub pinned: PinnedArenas,
    pub budget: Budget,
    pub profile: Option<Profile>,
    pub stopwatch: Stopwatch,
}

/// The launches of a step, and the graphs that have been recorded from them and from those before.
struct Track {
    binding: Binding,
    /// `None` with graphs off.
    recordings: Option<Recordings>,
}

impl Track {
    fn new(options: &Options) -> Self {
        let recordings = options.graphs.then(|| Recordings::new(options.graph_cache, options.fail_capture));
        Self { binding: Binding::default(), recordings }
    }
}

pub(crate) struct Program {
    /// Its number in the session.
    index: usize,
    /// Before the model, which it holds too.
    forecast: Option<Forecast>,
    model: Arc<Model>,
    plans: Plans,
    stand_ins: StandIns,
    /// Each prepared shape has a track of its own, so going from one to another binds and patches nothing.
    prepared: FxHashMap<PlanKey, (Arc<Plan>, usize)>,
    /// All other shapes share the first.
    tracks: Vec<Track>,
    /// The track of the last step.
    track: usize,
    // Working space, kept so that a step allocates nothing.
    key: PlanKey,
    addresses: Addresses,
    downloaded: Vec<u8>,
}

impl Program {
    const MOST_PREPARED: usize = 1024;

    pub fn new(index: usize, model: Arc<Model>, forecast: Option<Forecast>, options: &Options) -> Self {
        Self {
            index,
            forecast,
            model,
            plans: Plans::default(),
            stand_ins: StandIns::default(),
            prepared: FxHashMap::default(),
            tracks: vec![Track::new(options)],
            track: 0,
            key: PlanKey::default(),
            addresses: Addresses::default(),
            downloaded: Vec::new(),
        }
    }

    pub fn prepared(&self) -> usize {
        self.prepared.len()
    }

    pub fn stand_in_steps(&self) -> usize {
        self.stand_ins.steps()
    }

    /// What the last step launched.
    pub fn launched(&self) -> &Binding {
        &self.tracks[self.track].binding
    }

    /// The name of the last step's output at this address.
    pub fn output_at(&self, address: Address) -> Option<&str> {
        let named = self.addresses.arguments.iter().zip(&self.model.argument_names);
        named.skip(self.model.inputs.len()).find(|(own, _)| **own == address).map(|(_, name)| &**name)
    }

    /// Reads a step's inputs, and finds or makes its plan.
    fn plan(&mut self, shared: &mut Shared, arguments: &mut dyn Arguments, in_capture: bool) -> Result<Arc<Plan>> {
        let Shared { device, target, kernels, faults, stopwatch, .. } = shared;
        stopwatch.restart();
        self.addresses.nowhere = faults.nowhere();
        self.read_inputs(&**device, arguments)?;
        let (plan, track) = match self.prepared.get(&self.key) {
            Some((plan, track)) => (plan, *track),
            None => (self.plans.get(&self.model, &self.key, Resources { target, kernels, faults, in_capture })?, 0),
        };
        self.track = track;
        stopwatch.lap(|seconds| &mut seconds.plan);
        Ok(plan.clone())
    }

    /// Takes over where [`Program::plan`] has failed with `error`, if stand-ins can help.
    fn plan_with_stand_ins(&mut self, shared: &mut Shared, error: Error) -> Result<Arc<Plan>> {
        let Shared { kernels, faults, stopwatch, .. } = shared;
        let missing = error.downcast::<Uncompiled>()?;
        let forecast = self.forecast.as_ref().filter(|_| self.stand_ins.suit(&self.model, &self.key));
        let Some((forecast, target)) = forecast.zip(forecast.and_then(Forecast::stand_in_target)) else {
            return Err(missing.into());
        };
        let plan =
            self.plans.apart(&self.model, &self.key, Resources { target, kernels, faults, in_capture: false })?;
        self.stand_ins.note(&self.key);
        forecast.add(missing.0);
        self.track = 0;
        stopwatch.lap(|seconds| &mut seconds.plan);
        Ok(Arc::new(plan))
    }

    /// Finds the step's memory, and works out its launches.
    fn bind(
        &mut self,
        shared: &mut Shared,
        arguments: &mut dyn Arguments,
        plan: &Plan,
        capture: Option<&Capture>,
    ) -> Result<()> {
        let Shared { device, target, arena, pinned, budget, stopwatch, .. } = shared;
        // The arena comes first: giving a large one back may be what makes room for the outputs.
        let bytes = plan.arena_bytes();
        self.addresses.arena = match capture {
            Some(capture) => pinned.fit(capture, bytes, |all| budget.admit(arena.bytes() + all))?,
            None => {
                budget.admit(pinned.bytes() + bytes)?;
                arena.fit(device, self.index, bytes)?
            }
        };
        for (index, (shape, bytes)) in plan.outputs().enumerate() {
            self.addresses.push(arguments.output(index, shape)?, bytes);
        }
        stopwatch.lap(|seconds| &mut seconds.memory);
        let (device, overlaps) = (&**device, target.overlaps());
        let step = Step { device, model: &self.model, plan, addresses: &self.addresses, overlaps };
        self.tracks[self.track].binding.update(step)?;
        stopwatch.lap(|seconds| &mut seconds.bind);
        Ok(())
    }

    /// Adds one step to the caller's graph.
    pub fn capture(&mut self, shared: &mut Shared, arguments: &mut dyn Arguments, capture: &Capture) -> Result<()> {
        if shared.profile.is_some() {
            return Err(Capture::refusal("launches cannot be timed", "leave out the option profile"));
        }
        if let Some(index) = self.model.inputs.iter().position(|input| input.known) {
            let problem = format!("'{}' cannot be read back to work out a shape", self.model.argument_names[index]);
            return Err(Capture::refusal(&problem, "use a model whose shapes follow from those of its inputs"));
        }
        let plan = self.plan(shared, arguments, true)?;
        self.bind(shared, arguments, &plan, Some(capture))?;
        capture.add(&self.tracks[self.track].binding.launches)
    }

    /// Queues one step.
    pub fn step(&mut self, shared: &mut Shared, arguments: &mut dyn Arguments, graphs: bool) -> Result<Outcome> {
        let plan = self.plan(shared, arguments, false).or_else(|error| self.plan_with_stand_ins(shared, error))?;
        self.bind(shared, arguments, &plan, None)?;
        let is_new = self.track == 0 && self.plans.is_first_of_its_tokens(&plan);
        let next = self.likely_next(is_new);
        let Self { model, plans, key, tracks, track, .. } = self;
        let Shared { device, target, kernels, faults, profile, stopwatch, .. } = shared;
        let Track { binding, recordings } = &mut tracks[*track];
        let mut queue = || match recordings {
            Some(recordings) if graphs && !binding.launches.is_empty() => {
                recordings.run(&**device, binding, key, is_new, stopwatch)
            }
            _ => {
                device.launch(&binding.launches)?;
                stopwatch.lap(|seconds| &mut seconds.launch);
                Ok(Outcome::default())
            }
        };
        let outcome = match (profile, next) {
            (Some(profile), _) => profile.run(device, binding, model, &kernels.names).map(|()| Outcome::default()),
            (None, None) => queue(),
            (None, Some(next)) => {
                let resources = Resources { target, kernels, faults, in_capture: false };
                plans.helpers.clone().join(|| plans.foresee(model, &next, resources), queue)
            }
        };
        plans.trim();
        outcome
    }

    /// After a prompt, the first decode step: a helper makes most of its plan while the prompt is launched and runs. A
    /// short step whose tokens have come before is no prompt, but a check of drafts or the like.
    fn likely_next(&self, is_new: bool) -> Option<PlanKey> {
        self.forecast.as_ref()?;
        let is_prompt = is_new || forecast::is_long_prompt(&self.model, &self.key);
        is_prompt.then(|| forecast::after_prompt(&self.model, &self.key)).flatten()
    }

    /// Gives the first steps plans to start from, and memory for their own.
    pub fn plan_first(&mut self, shared: &mut Shared) {
        let Shared { target, kernels, faults, .. } = shared;
        let keys = self.forecast.as_ref().map(|forecast| forecast.first_keys(&self.model)).unwrap_or_default();
        if keys.is_empty() {
            return;
        }
        for key in keys {
            self.plans.expect(&key);
            self.plans.foresee(&self.model, &key, Resources { target, kernels, faults, in_capture: false });
        }
        spare_heap::touch();
        self.plans.trim();
    }

    /// Does [`Preparation::Kernels`].
    pub fn prepare_kernels(
        &mut self,
        shared: &mut Shared,
        arguments: &mut dyn Arguments,
        compiler: &Arc<Compiler>,
    ) -> Result<()> {
        // A caller who names shapes knows better than the forecast.
        self.forecast = None;
        self.read_inputs(&*shared.device, arguments)?;
        let drafts = plan::drafts(&self.model, &self.key, &shared.target)?;
        for (index, draft) in drafts[self.model.first_delivery()..].iter().enumerate() {
            arguments.output(index, &draft.node.outputs[0].as_ref().expect("a delivery has an output").shape)?;
        }
        compiler.compile_later(merging::calls(&self.model, &shared.target, drafts));
        Ok(())
    }

    /// Does [`Preparation::Graph`].
    pub fn prepare_graph(
        &mut self,
        shared: &mut Shared,
        arguments: &mut dyn Arguments,
        options: &Options,
    ) -> Result<Outcome> {
        self.forecast = None;
        let plan = self.plan(shared, arguments, false)?;
        let is_new = self.track == 0;
        if is_new {
            ensure!(
                self.prepared.len() < Self::MOST_PREPARED,
                "at most {} shapes can be prepared",
                Self::MOST_PREPARED
            );
            self.track = self.tracks.len();
            self.tracks.push(Track::new(options));
        }
        let bound = self.bind(shared, arguments, &plan, None);
        if bound.is_err() && is_new {
            self.tracks.pop();
            self.track = 0;
        }
        bound?;
        shared.arena.keep(plan.arena_bytes());
        self.prepared.insert(self.key.clone(), (plan, self.track));
        let Track { binding, recordings } = &mut self.tracks[self.track];
        let recordings = recordings.as_mut().filter(|_| shared.profile.is_none() && !binding.launches.is_empty());
        let outcome = recordings.map(|recordings| recordings.prepare(&*shared.device, binding));
        shared.stopwatch.lap(|seconds| &mut seconds.graph);
        Ok(outcome.unwrap_or_default())
    }

    fn read_inputs(&mut self, device: &dyn Device, arguments: &mut dyn Arguments) -> Result<()> {
        self.key.clear();
        self.addresses.clear();
        for (index, input) in self.model.inputs.iter().enumerate() {
            let (shape, address) = arguments.input(index)?;
            self.key.push_shape(shape);
            let bytes = input.dtype.bytes(shape.iter().product());
            self.addresses.push(address, bytes);
            if input.known && bytes > 0 {
                self.downloaded.resize(bytes, 0);
                device.download(&mut self.downloaded, address)?;
                self.key.push_elements(known::elements(input.dtype, &self.downloaded));
            }
        }
        Ok(())
    }
}
