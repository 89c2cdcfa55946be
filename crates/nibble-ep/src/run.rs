//! One call of `Run`: its mode, and how the device's queue is ordered with other streams meanwhile.
//!
//! The caller's stream is followed once at the start and preceded once at the end. A neighbour is the stream on which
//! another provider of the session, such as ONNX Runtime's CUDA provider, runs its nodes. ONNX Runtime takes all nodes
//! of one GPU to be on that stream and orders nothing between them. It also gives the neighbour the allocator and the
//! copies of the first provider in the list, and does not tell a plugin's copies the stream. So every step, copy,
//! allocation and release in such a run is ordered here.

use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use nibble_device::Stream;
use nibble_engine::{Arguments, Capture, ProgramId, RunMode, Session};

thread_local! {
    /// The innermost last: a custom operator may run another session.
    static RUNS: RefCell<Vec<Run>> = const { RefCell::new(Vec::new()) };
}

/// A session, and what its runs have learnt.
pub struct Runner {
    pub session: Arc<Session>,
    has_neighbour: AtomicBool,
    has_run: AtomicBool,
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
    mode: RunMode,
    /// If the caller is recording its stream, nothing runs and nothing needs ordering.
    pub capture: Option<Capture>,
    neighbour: Neighbour,
}

impl Runner {
    pub fn new(session: Arc<Session>) -> Arc<Self> {
        Arc::new(Self { session, has_neighbour: AtomicBool::new(false), has_run: AtomicBool::new(false) })
    }

    pub fn has_run(&self) -> bool {
        self.has_run.load(Ordering::Relaxed)
    }

    pub fn start_run(self: &Arc<Self>, mode: RunMode) -> Result<()> {
        let run = Run::new(self, mode)?;
        self.has_run.store(true, Ordering::Relaxed);
        RUNS.with_borrow_mut(|runs| runs.push(run));
        Ok(())
    }

    pub fn end_run(&self) -> Result<()> {
        let Some(run) = RUNS.with_borrow_mut(Vec::pop).filter(|run| run.capture.is_none()) else { return Ok(()) };
        // Its outputs are read and freed later, when the neighbour's stream may be gone.
        run.after_neighbour()?;
        self.session.precede_caller()?;
        // Steps that were to synchronise have done so. The others may have ended all the same, to copy an output.
        if run.mode.synchronize { Ok(()) } else { self.session.poll() }
    }

    /// `stream` is the one that ONNX Runtime gave the node, if any.
    pub fn step(
        self: &Arc<Self>,
        program: ProgramId,
        arguments: &mut dyn Arguments,
        stream: *mut c_void,
    ) -> Result<()> {
        // The borrow ends before the step, whose outputs come from the allocator.
        let Some((mode, capture)) = with_run(|run| run.meet(stream).map(|()| (run.mode, run.capture.clone())))? else {
            // A worker of the parallel executor does not know the run's mode. The default is safe.
            self.start_run(RunMode::DEFAULT)?;
            let refusal = || Capture::refusal("the parallel executor cannot be used", "use ORT_SEQUENTIAL");
            let stepped = with_run(|run| run.capture.as_ref().map_or(Ok(()), |_| Err(refusal())))
                .and_then(|_| self.step(program, arguments, stream));
            return stepped.and(self.end_run());
        };
        if let Some(capture) = capture {
            return self.session.capture(program, arguments, &capture);
        }
        if stream.is_null() {
            return self.session.run(program, arguments, mode);
        }
        with_run(|run| run.after_neighbour())?;
        let stepped = self.session.run(program, arguments, mode);
        stepped.and(with_run(|run| run.before_neighbour()).map(drop))
    }
}

/// Calls `action` if this thread is inside a run.
#[inline]
pub fn with_run<T>(action: impl FnOnce(&mut Run) -> Result<T>) -> Result<Option<T>> {
    // Tensors are freed while a thread ends, too.
    RUNS.try_with(|runs| runs.borrow_mut().last_mut().map(action).transpose()).unwrap_or(Ok(None))
}

impl Run {
    fn new(runner: &Arc<Runner>, mode: RunMode) -> Result<Self> {
        let neighbour =
            if runner.has_neighbour.load(Ordering::Relaxed) { Neighbour::Unseen } else { Neighbour::Absent };
        Ok(Self { runner: runner.clone(), mode, capture: runner.session.follow_caller()?, neighbour })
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
