//! The engine's side of one `InferenceSession`.

use std::fs::OpenOptions;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nibble_device::{Address, Device};
use nibble_graph::Graph;
use nibble_ops::{GemmMode, Target};

use crate::capture::{Capture, PinnedArenas, collect_released};
use crate::compiler::{Compiler, Uncompiled};
use crate::faults::Faults;
use crate::forecast::Forecast;
use crate::kernels::Kernels;
use crate::memory::{Arena, Budget, TrimOnDrop};
use crate::model::Model;
use crate::options::arch_name;
use crate::pending::{Pending, Ticket};
use crate::profile::Profile;
use crate::program::{Program, Shared};
use crate::recordings::Outcome;
use crate::statistics::{Counts, Statistics, Versions};
use crate::stopwatch::Stopwatch;
use crate::{Arguments, Declined, Options, Preparation, RunMode, STREAM_OPTION, lock, refusals};

/// Oldest first.
static LIVE: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());
static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// The runtime that a session works for.
pub struct Host {
    pub version: String,
    pub warn: Box<dyn Fn(&str) + Send + Sync>,
}

/// A graph that a session has loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProgramId(usize);

/// Any thread may call; steps take turns.
pub struct Session {
    id: u64,
    device: Arc<dyn Device>,
    options: Options,
    target: Target,
    versions: Versions,
    compiler: Arc<Compiler>,
    warn: Box<dyn Fn(&str) + Send + Sync>,
    /// The caller's graphs hold it too, for its weights and its fault record.
    state: Arc<Mutex<State>>,
    /// Apart from `state`, so that reading statistics never waits for a step.
    counts: Mutex<Counts>,
}

struct State {
    programs: Vec<Program>,
    shared: Shared,
    pending: Pending,
    /// Last, so that the other fields have freed their memory.
    _trim: TrimOnDrop,
}

impl Session {
    pub fn new(device: Arc<dyn Device>, mut options: Options, host: Host) -> Result<Arc<Self>> {
        options.compile_ahead.get_or_insert(device.compiles_ahead());
        let info = device.info();
        let target = options.target(info);
        if options.gemm == GemmMode::Tuned {
            device.blas().context("gemm=tuned needs cuBLASLt, which the other values of gemm do not")?;
        }
        collect_released();
        if let Some(stream) = options.user_compute_stream {
            let streams = device.streams().and_then(|streams| streams.check(stream).map(|()| streams));
            let streams =
                streams.with_context(|| format!("bad value '{}' for the option {STREAM_OPTION}", stream.0))?;
            ensure!(!streams.is_capturing(stream)?, "a session cannot be opened while its stream is being captured");
            // Its owner may have freed tensors that work on it still uses.
            streams.follow(stream)?;
        }
        if options.graphs && target.overlaps() && !device.records_overlap() {
            let driver = &info.driver;
            (host.warn)(&format!(
                "under {driver}, the launches of a graph cannot overlap, so decoding is slower; \
                 install NVIDIA driver 545 or later, for CUDA 12.3"
            ));
        }
        if let Some(shortcoming) = device.shortcoming() {
            (host.warn)(&shortcoming);
        }
        let versions = Versions {
            name: info.name.clone(),
            arch: arch_name(info.arch),
            driver: info.driver.clone(),
            ort: host.version,
            nibble: env!("CARGO_PKG_VERSION"),
        };
        let compiler = Compiler::new(device.clone(), &options);
        let shared = Shared {
            target: target.clone(),
            kernels: Kernels::new(device.clone(), compiler.clone(), &options),
            faults: Faults::new(&device)?,
            arena: Arena::default(),
            pinned: PinnedArenas::default(),
            budget: Budget { weight_bytes: 0, limit: options.gpu_mem_limit },
            profile: options.profile.is_some().then(Profile::new),
            stopwatch: Stopwatch::new(),
            device: device.clone(),
        };
        let state = Arc::new(Mutex::new(State {
            programs: Vec::new(),
            shared,
            pending: Pending::default(),
            _trim: TrimOnDrop(device.clone()),
        }));
        let counts = Counts::new(options.needs_chain(info));
        let mut live = lock(&LIVE);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let session = Arc::new(Self {
            id,
            device,
            options,
            target,
            versions,
            compiler,
            warn: host.warn,
            state,
            counts: Mutex::new(counts),
        });
        live.retain(|session| session.strong_count() > 0);
        live.push(Arc::downgrade(&session));
        Ok(session)
    }

    /// Its number in the statistics.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Whether one program is the whole graph.
    pub fn is_whole(&self) -> bool {
        let programs = lock(&self.state).programs.len();
        programs == 1 && lock(&self.counts).declined.0.is_empty()
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    pub fn trusts_graph_ids(&self) -> bool {
        self.options.trust_graph_ids
    }

    pub fn warn(&self, text: &str) {
        (self.warn)(text);
    }

    pub fn declined(&self) -> Declined {
        lock(&self.counts).declined.clone()
    }

    pub fn set_declined(&self, declined: Declined) {
        if let Some(tag) = &self.options.session_tag {
            refusals::record(tag, &declined);
        }
        lock(&self.counts).declined = declined;
    }

    /// Loads one group of claimed nodes. The graph's constants are not needed afterwards.
    pub fn load(&self, graph: Graph<'_>) -> Result<ProgramId> {
        let State { programs, shared, .. } = &mut *lock(&self.state);
        let model = Model::load(graph, &shared.device, &self.target, &self.options)?;
        shared.budget.admit(model.weights.bytes())?;
        shared.budget.weight_bytes += model.weights.bytes();
        lock(&self.counts).weight_bytes = shared.budget.weight_bytes;
        let model = Arc::new(model);
        let forecast = (self.options.compile_ahead == Some(true)).then(|| {
            // A caller's capture needs the kernels that a run before it has made.
            let stand_ins = self.options.user_compute_stream.is_none();
            Forecast::start(&self.compiler, &model, &self.target, stand_ins)
        });
        let mut program = Program::new(programs.len(), model, forecast.transpose()?, &self.options);
        program.plan_first(shared);
        programs.push(program);
        Ok(ProgramId(programs.len() - 1))
    }

    /// Puts later steps after the work on the caller's stream. If that is being recorded, returns the capture instead.
    pub fn follow_caller(&self) -> Result<Option<Capture>> {
        let Some(stream) = self.options.user_compute_stream else { return Ok(None) };
        let capture = Capture::of(&self.device, stream)?;
        if capture.is_none() {
            collect_released();
            self.device.streams()?.follow(stream)?;
        }
        Ok(capture)
    }

    /// Puts later work on the caller's stream after the steps so far.
    pub fn precede_caller(&self) -> Result<()> {
        self.options.user_compute_stream.map_or(Ok(()), |stream| self.device.streams()?.precede(stream))
    }

    /// Adds one step to the caller's graph, which from then on keeps all of the session's memory that it uses.
    pub fn capture(&self, program: ProgramId, arguments: &mut dyn Arguments, capture: &Capture) -> Result<()> {
        capture.pin(self.state.clone())?;
        let State { programs, shared, .. } = &mut *lock(&self.state);
        programs[program.0].capture(shared, arguments, capture)?;
        let mut counts = lock(&self.counts);
        counts.caller_captures += 1;
        counts.pinned_bytes = shared.pinned.bytes();
        Ok(())
    }

    /// Runs one step.
    pub fn run(&self, program: ProgramId, arguments: &mut dyn Arguments, mode: RunMode) -> Result<()> {
        self.step(program, arguments, mode, false).map(drop)
    }

    /// As [`Session::run`], but it may leave the wait that `mode` asks for to [`Session::wait`].
    pub fn start(&self, program: ProgramId, arguments: &mut dyn Arguments, mode: RunMode) -> Result<Option<Ticket>> {
        self.step(program, arguments, mode, true)
    }

    /// Waits for a step, and reports its faults.
    pub fn wait(&self, ticket: Ticket) -> Result<()> {
        let State { shared, pending, .. } = &mut *lock(&self.state);
        pending.redeem(ticket, || self.wait_for_device(shared))
    }

    fn step(
        &self,
        program: ProgramId,
        arguments: &mut dyn Arguments,
        mode: RunMode,
        may_defer: bool,
    ) -> Result<Option<Ticket>> {
        self.with_kernels(|State { programs, shared, pending, .. }| {
            shared.faults.check().context("an earlier run, which did not synchronise, failed")?;
            let program = &mut programs[program.0];
            let outcome = program.step(shared, arguments, mode.graphs);
            // Counting happens while the device is busy.
            let replayed = self.account(shared, outcome)?.replayed;
            lock(&self.counts).add_step(replayed, program.launched(), &shared.kernels.names);
            lock(&self.counts).stand_in_steps = programs.iter().map(Program::stand_in_steps).sum();
            if mode.synchronize && (!may_defer || pending.is_contended) {
                return self.wait_for_device(shared).map(|()| None);
            }
            Ok(mode.synchronize.then(|| pending.open()))
        })
    }

    /// Gets ready for steps with the shapes and addresses of `arguments`. It launches nothing.
    pub fn prepare(&self, program: ProgramId, arguments: &mut dyn Arguments, what: Preparation) -> Result<()> {
        // Other nodes would run, and on values that nothing has computed.
        ensure!(self.is_whole(), "a graph that is split with another provider cannot be prepared");
        self.with_kernels(|State { programs, shared, .. }| {
            let program = &mut programs[program.0];
            if what == Preparation::Kernels {
                return program.prepare_kernels(shared, arguments, &self.compiler);
            }
            let outcome = program.prepare_graph(shared, arguments, &self.options);
            lock(&self.counts).prepared = program.prepared();
            self.account(shared, outcome).map(drop)
        })
    }

    /// Locks the state, with no step's faults left to be picked up by another.
    fn take_turn(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        let State { shared, pending, .. } = &mut *state;
        pending.settle(|| self.wait_for_device(shared));
        state
    }

    fn wait_for_device(&self, shared: &mut Shared) -> Result<()> {
        shared.device.synchronize()?;
        self.report(shared)
    }

    /// Does `work` under the lock. If that lacks kernels, they are compiled while other threads' steps go ahead.
    fn with_kernels<T>(&self, mut work: impl FnMut(&mut State) -> Result<T>) -> Result<T> {
        let mut waited = 0.0;
        loop {
            let mut state = self.take_turn();
            state.shared.stopwatch.seconds.compile += waited;
            let error = match work(&mut state) {
                Ok(result) => return Ok(result),
                Err(error) => error,
            };
            drop(state);
            let start = Instant::now();
            self.compiler.compile(&error.downcast::<Uncompiled>()?.0)?;
            waited = start.elapsed().as_secs_f64();
        }
    }

    /// Brings the statistics up to date, also after a failure.
    fn account(&self, shared: &mut Shared, outcome: Result<Outcome>) -> Result<Outcome> {
        let mut counts = lock(&self.counts);
        (counts.arena_bytes, counts.pinned_bytes) = (shared.arena.bytes(), shared.pinned.bytes());
        counts.host_seconds = shared.stopwatch.seconds;
        shared.kernels.products.update(&mut counts.tuner);
        let outcome = outcome?;
        let first_fallback = counts.add_outcome(&outcome);
        drop(counts);
        if let Some(reason) = outcome.fallback.as_ref().filter(|_| first_fallback) {
            (self.warn)(&format!("running without a CUDA graph, with the same results but more slowly: {reason}"));
        }
        Ok(outcome)
    }

    /// Passes on what kernels have reported by now.
    fn report(&self, shared: &mut Shared) -> Result<()> {
        shared.faults.new_warning().iter().for_each(|warning| (self.warn)(warning));
        shared.faults.check()
    }

    /// The name of the output that the last step of a program wrote to this address.
    pub fn output_at(&self, address: Address) -> Option<String> {
        lock(&self.state).programs.iter().rev().find_map(|program| program.output_at(address)).map(String::from)
    }

    /// Waits for queued steps and for the caller's stream, and reports faults. Inside a capture it does nothing.
    pub fn synchronize(&self) -> Result<()> {
        self.follow_caller()?.map_or_else(|| self.drain(), |_| Ok(()))
    }

    fn drain(&self) -> Result<()> {
        self.wait_for_device(&mut self.take_turn().shared)
    }

    /// Reports a fault that queued steps have raised so far, without waiting for them otherwise.
    pub fn poll(&self) -> Result<()> {
        self.report(&mut self.take_turn().shared)
    }

    /// One JSON object.
    pub fn statistics(&self) -> String {
        let counts = &*lock(&self.counts);
        let session_tag = self.options.session_tag.as_deref();
        let statistics =
            Statistics { session: self.id, session_tag, counts, options: &self.options, device: &self.versions };
        serde_json::to_string(&statistics).expect("statistics have only string keys and UTF-8 paths")
    }

    /// Waits for queued steps and writes the statistics and the profile. Returns everything that went wrong.
    pub fn finish(&self) -> Vec<anyhow::Error> {
        self.compiler.drop_backlog();
        // The caller's stream may be gone by now.
        let mut results = vec![self.drain()];
        collect_released();
        if let Some(path) = &self.options.stats_file {
            // One write, so that the lines of several processes do not mix.
            let line = self.statistics() + "\n";
            let file = OpenOptions::new().create(true).append(true).open(path);
            let written = file.and_then(|mut file| file.write_all(line.as_bytes()));
            results.push(written.with_context(|| format!("cannot write statistics to {}", path.display())));
        }
        if let (Some(path), Some(profile)) = (&self.options.profile, &lock(&self.state).shared.profile) {
            let written = profile.write(path, self.id);
            results.push(written.with_context(|| format!("cannot write the profile to {}", path.display())));
        }
        // The caller's graphs may keep the rest.
        lock(&self.state).shared.arena = Arena::default();
        results.into_iter().filter_map(Result::err).collect()
    }
}

/// A JSON array with the statistics of every live session, oldest first.
pub fn live_statistics() -> String {
    let sessions: Vec<Arc<Session>> = lock(&LIVE).iter().filter_map(Weak::upgrade).collect();
    format!("[{}]", sessions.iter().map(|session| session.statistics()).collect::<Vec<_>>().join(","))
}
