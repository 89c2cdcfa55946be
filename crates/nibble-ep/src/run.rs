//! One call of `Run`: its mode, and how the device's queue is ordered with other streams meanwhile.
//!
//! The caller's stream is followed once at the start and preceded once at the end. A neighbour is the stream on which
//! another provider of the session, such as ONNX Runtime's CUDA provider, runs its nodes. ONNX Runtime takes all nodes
//! of one GPU to be on that stream and orders nothing between them. It also gives the neighbour the allocator and the
//! copies of the first provider in the list, and does not tell a plugin's copies the stream. So every step, copy,
//! allocation and release in such a run is ordered here.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use nibble_device::{Address, Stream};
use nibble_engine::{Arguments, Capture, Preparation, ProgramId, RunMode, Session, Ticket};

use crate::boundary::Span;
use crate::replay::{Noting, Replays};

thread_local! {
    /// The innermost last: a custom operator may run another session.
    static RUNS: RefCell<Vec<Run>> = const { RefCell::new(Vec::new()) };
}

/// A session, and what its runs have learnt.
pub struct Runner {
    pub session: Arc<Session>,
    has_neighbour: AtomicBool,
    has_run: AtomicBool,
    /// The names of the whole graph's inputs and outputs.
    pub boundary: OnceLock<HashSet<String>>,
    pub programs: AtomicUsize,
    /// How much of its caches has come from the host so far.
    uploaded_cache_bytes: AtomicUsize,
    pub replays: Replays,
}

/// What a run's options ask for.
#[derive(Clone, Copy)]
pub struct Request {
    pub mode: RunMode,
    /// If there is one, it takes the place of the step.
    pub preparation: Option<Preparation>,
    /// Under `trust_graph_ids` or with `nibble.keep`, the id by which later runs will repeat this one.
    pub graph_id: Option<c_int>,
}

impl Request {
    const DEFAULT: Self = Self { mode: RunMode::DEFAULT, preparation: None, graph_id: None };
}

#[derive(Clone, Copy, PartialEq)]
enum Neighbour {
    Absent,
    /// Earlier runs had one. Each run may be given another stream, and this one has not shown yet.
    Unseen,
    On(Stream),
}

pub struct Run {
    runner: Arc<Runner>,
    request: Request,
    /// Whether ONNX Runtime has made a tensor for this run.
    pub has_allocated: bool,
    /// If the caller is recording its stream, nothing runs and nothing needs ordering.
    pub capture: Option<Capture>,
    neighbour: Neighbour,
    /// Where this run has put tensors from the host.
    pub uploads: Vec<Address>,
    /// Only kept for a session of several programs.
    pub spans: Vec<Span>,
    /// The step that the run's end must wait for.
    ticket: Option<Ticket>,
}

impl Runner {
    pub fn new(session: Arc<Session>) -> Arc<Self> {
        Arc::new(Self {
            session,
            has_neighbour: AtomicBool::new(false),
            has_run: AtomicBool::new(false),
            boundary: OnceLock::new(),
            programs: AtomicUsize::new(0),
            uploaded_cache_bytes: AtomicUsize::new(0),
            replays: Replays::default(),
        })
    }

    /// Gives one hint, when so much of the cache has crossed the bus that it is plainly carried from step to step.
    pub fn note_uploaded_cache(&self, name: &str, bytes: usize) {
        const WORTH_A_HINT: usize = 16 << 20;
        let before = self.uploaded_cache_bytes.fetch_add(bytes, Ordering::Relaxed);
        if (before + 1..=before + bytes).contains(&WORTH_A_HINT) {
            self.session.warn(&format!(
                "the cache ('{name}' and the like) is copied from the host on every step, which takes far longer than \
                 the step. Keep it on the GPU: with an IOBinding, bind each past and its present to one \"cuda\" \
                 OrtValue of the longest length, as examples/generate.py does"
            ));
        }
    }

    pub fn has_run(&self) -> bool {
        self.has_run.load(Ordering::Relaxed)
    }

    pub fn start_run(self: &Arc<Self>, request: Request) -> Result<()> {
        let run = Run::new(self, request)?;
        self.has_run.store(true, Ordering::Relaxed);
        RUNS.with_borrow_mut(|runs| runs.push(run));
        Ok(())
    }

    pub fn end_run(&self) -> Result<()> {
        let Some(mut run) = RUNS.with_borrow_mut(Vec::pop).filter(|run| run.capture.is_none()) else { return Ok(()) };
        let waited = run.ticket.take().map_or(Ok(()), |ticket| self.session.wait(ticket));
        // Its outputs are read and freed later, when the neighbour's stream may be gone.
        run.after_neighbour()?;
        self.session.precede_caller()?;
        // Steps that were to synchronise have done so. The others may have ended all the same, to copy an output.
        if run.request.mode.synchronize { waited } else { self.session.poll() }
    }

    /// `stream` is the one that ONNX Runtime gave the node, if any.
    pub fn step(
        self: &Arc<Self>,
        program: ProgramId,
        arguments: &mut dyn Arguments,
        stream: *mut c_void,
    ) -> Result<()> {
        // The borrow ends before the step, whose outputs come from the allocator.
        let asked = with_run(|run| run.meet(stream).map(|()| (run.request, run.capture.clone())))?;
        let Some((Request { mode, preparation, graph_id }, capture)) = asked else {
            // A worker of the parallel executor does not know the run's mode. The default is safe.
            ensure!(!self.session.trusts_graph_ids(), "trust_graph_ids needs ORT_SEQUENTIAL");
            self.start_run(Request::DEFAULT)?;
            let refusal = || Capture::refusal("the parallel executor cannot be used", "use ORT_SEQUENTIAL");
            let stepped = with_run(|run| run.capture.as_ref().map_or(Ok(()), |_| Err(refusal())))
                .and_then(|_| self.step(program, arguments, stream));
            return stepped.and(self.end_run());
        };
        if let Some(id) = graph_id {
            let is_plain = preparation.is_none() && capture.is_none();
            ensure!(
                is_plain,
                "under trust_graph_ids, a run that prepares or is captured needs gpu_graph_id = -1; nor can it be kept"
            );
            return self.step_and_note(id, program, arguments, mode);
        }
        if let Some(what) = preparation {
            ensure!(capture.is_none(), Capture::refusal("nothing can be prepared", "prepare before it"));
            return self.session.prepare(program, arguments, what);
        }
        if let Some(capture) = capture {
            return self.session.capture(program, arguments, &capture);
        }
        if stream.is_null() {
            return self.step_alone(program, arguments, mode);
        }
        with_run(|run| run.after_neighbour())?;
        let stepped = self.session.run(program, arguments, mode);
        stepped.and(with_run(|run| run.before_neighbour()).map(drop))
    }

    /// A step with no neighbour. If it is the run's only one and all its tensors are the caller's, nothing has to follow
    /// it, and the wait is left to the run's end.
    fn step_alone(&self, program: ProgramId, arguments: &mut dyn Arguments, mode: RunMode) -> Result<()> {
        let mut ticket = self.session.start(program, arguments, mode)?;
        with_run(|run| {
            run.ticket = ticket.take_if(|_| !run.has_allocated && self.programs.load(Ordering::Relaxed) == 1);
            Ok(())
        })?;
        ticket.map_or(Ok(()), |ticket| self.session.wait(ticket))
    }

    fn step_and_note(&self, id: c_int, program: ProgramId, arguments: &mut dyn Arguments, mode: RunMode) -> Result<()> {
        self.replays.check_room(id)?;
        // Such a tensor may be gone by the next run.
        let is_bound = &|| with_run(|run| Ok(!run.has_allocated)).is_ok_and(|is_bound| is_bound == Some(true));
        let mut noting = Noting { arguments, is_bound, tensors: Default::default() };
        self.session.run(program, &mut noting, mode)?;
        self.replays.add(id, program, noting.tensors);
        Ok(())
    }

    /// A whole run on the tensors of an earlier one. It does not synchronise.
    pub fn replay(self: &Arc<Self>, id: c_int) -> Result<()> {
        let (program, tensors) = self.replays.get(id)?;
        self.start_run(Request { mode: RunMode { graphs: true, synchronize: false }, ..Request::DEFAULT })?;
        self.step(program, &mut &*tensors, std::ptr::null_mut()).and(self.end_run())
    }
}

/// Calls `action` if this thread is inside a run.
#[inline]
pub fn with_run<T>(action: impl FnOnce(&mut Run) -> Result<T>) -> Result<Option<T>> {
    // Tensors are freed while a thread ends, too.
    RUNS.try_with(|runs| runs.borrow_mut().last_mut().map(action).transpose()).unwrap_or(Ok(None))
}

impl Run {
    fn new(runner: &Arc<Runner>, request: Request) -> Result<Self> {
        let neighbour =
            if runner.has_neighbour.load(Ordering::Relaxed) { Neighbour::Unseen } else { Neighbour::Absent };
        Ok(Self {
            runner: runner.clone(),
            request,
            has_allocated: false,
            capture: runner.session.follow_caller()?,
            neighbour,
            uploads: Vec::new(),
            spans: Vec::new(),
            ticket: None,
        })
    }

    /// Takes note of a stream that ONNX Runtime has shown, unless it is null.
    #[inline]
    pub fn meet(&mut self, stream: *mut c_void) -> Result<()> {
        let stream = Stream(stream as usize);
        if stream.0 == 0 || self.neighbour == Neighbour::On(stream) {
            return Ok(());
        }
        let agrees = match &self.capture {
            Some(capture) => capture.stream == stream,
            None => !self.runner.session.device().streams()?.is_capturing(stream)?,
        };
        let cure = "give every provider the stream that is being captured as its user_compute_stream";
        ensure!(agrees, Capture::refusal("all providers must use one stream", cure));
        if let Neighbour::On(_) = self.neighbour {
            self.after_neighbour()?;
        }
        self.runner.has_neighbour.store(true, Ordering::Relaxed);
        self.neighbour = Neighbour::On(stream);
        self.before_neighbour()
    }

    pub fn session(&self) -> &Session {
        &self.runner.session
    }

    pub fn has_met_neighbour(&self) -> bool {
        matches!(self.neighbour, Neighbour::On(_))
    }

    /// Puts the queue's later work after what the neighbour has been given so far.
    #[inline]
    pub fn after_neighbour(&self) -> Result<()> {
        let device = self.runner.session.device();
        match self.neighbour {
            Neighbour::On(stream) if self.capture.is_none() => device.streams()?.follow(stream),
            Neighbour::Unseen if self.capture.is_none() => device.streams()?.synchronize_all(),
            _ => Ok(()),
        }
    }

    /// Puts the neighbour's later work after what is in the queue.
    #[inline]
    pub fn before_neighbour(&self) -> Result<()> {
        let device = self.runner.session.device();
        match self.neighbour {
            Neighbour::On(stream) if self.capture.is_none() => device.streams()?.precede(stream),
            Neighbour::Unseen if self.capture.is_none() => device.synchronize(),
            _ => Ok(()),
        }
    }
}
