//! A caller's stream and graph, with a stand-in for CUDA's on the emulator.

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::Result;
use nibble_device::{Address, Launch, Stream, Streams};

use crate::harness::{Bound, Runner, graph};
use crate::spy::Spy;
use crate::{STEPS, accumulate};

#[derive(Default)]
struct Graph {
    launches: Vec<Launch>,
    releases: Vec<Box<dyn FnOnce() + Send>>,
}

impl Graph {
    fn replay(&self) {
        nibble_emulator::open().unwrap().launch(&self.launches).unwrap();
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.releases.drain(..).for_each(|release| release());
    }
}

thread_local! {
    static CAPTURING: RefCell<Option<Graph>> = const { RefCell::new(None) };
}

/// The emulator's work is done when a call returns, so there is nothing to order.
pub struct HostStreams;

impl Streams for HostStreams {
    fn check(&self, _: Stream) -> Result<()> {
        Ok(())
    }

    fn follow(&self, stream: Stream) -> Result<()> {
        assert!(!self.is_capturing(stream)?, "this would draw the queue into the capture");
        Ok(())
    }

    fn precede(&self, stream: Stream) -> Result<()> {
        self.follow(stream)
    }

    fn synchronize_all(&self) -> Result<()> {
        Ok(())
    }

    fn is_capturing(&self, _: Stream) -> Result<bool> {
        Ok(CAPTURING.with_borrow(Option::is_some))
    }

    fn capture(&self, _: Stream, launches: &[Launch]) -> Result<()> {
        CAPTURING.with_borrow_mut(|graph| graph.as_mut().unwrap().launches.extend_from_slice(launches));
        Ok(())
    }

    fn allocate_idle(&self, bytes: usize) -> Result<Address> {
        nibble_emulator::open()?.allocate(bytes)
    }

    fn on_release(&self, _: Stream, release: Box<dyn FnOnce() + Send>) -> Result<()> {
        CAPTURING.with_borrow_mut(|graph| graph.as_mut().unwrap().releases.push(release));
        Ok(())
    }
}

fn on_stream(graph: nibble_graph::Graph<'_>) -> Runner {
    Runner::on(Arc::new(Spy(nibble_emulator::open().unwrap())), graph, &[("user_compute_stream", "4096")])
}

fn capture(runner: &Runner, bound: &mut Bound) -> Result<Graph> {
    CAPTURING.set(Some(Graph::default()));
    let capture = runner.session.follow_caller()?.unwrap();
    let result = runner.session.capture(runner.program, bound, &capture).and(runner.session.synchronize());
    let graph = CAPTURING.take().unwrap();
    result.map(|()| graph)
}

/// The emulator unmaps what is freed, so a replay that used such memory would fail.
#[test]
fn a_callers_graph_outlives_a_larger_arena_and_the_session() {
    let (runner, mut bound) = (on_stream(accumulate()), crate::in_place());
    runner.step(&mut bound).unwrap();
    let graph = capture(&runner, &mut bound).unwrap();
    assert_eq!(bound.outputs[0].elements(), [4, 9], "a capture runs nothing");
    assert_eq!((runner.counts(STEPS), runner.counts(["caller_captures"])), ([1, 0, 0, 0], [1]));
    runner.run(&[&[1; 4000], &[2; 4000]], 1).unwrap();
    graph.replay();
    runner.step(&mut bound).unwrap();
    assert!(runner.session.finish().is_empty());
    drop(runner);
    graph.replay();
    assert_eq!(bound.outputs[0].elements(), [16, 36]);
}

#[test]
fn graphs_share_an_arena_until_the_last_is_destroyed() {
    let (runner, mut bound) = (on_stream(accumulate()), crate::in_place());
    let mut pinned = || {
        assert!(runner.session.follow_caller().unwrap().is_none());
        runner.step(&mut bound).unwrap();
        runner.counts(["pinned_bytes"])[0]
    };
    assert_eq!(pinned(), 0);
    let first = capture(&runner, &mut crate::in_place()).unwrap();
    let one = pinned();
    let second = capture(&runner, &mut crate::in_place()).unwrap();
    assert!(one > 0 && pinned() == one);
    drop(first);
    second.replay();
    assert_eq!(pinned(), one);
    drop(second);
    // Another test's thread may be the one that is freeing it.
    assert!((0..1000).any(|_| pinned() == 0));
}

#[test]
fn a_capture_neither_compiles_nor_reads_back() {
    let refusal = |graph, inputs: &[&[i64]]| {
        format!("{:#}", capture(&on_stream(graph), &mut Bound::new(inputs, 1)).err().expect("it is refused"))
    };
    assert!(refusal(accumulate(), &[&[1], &[2]]).contains("kernels cannot be compiled; run once"));
    let sized = graph(&["x", "size"], &[("Expand", &["x", "size"], "y")], &["y"]);
    assert!(refusal(sized, &[&[1], &[4]]).contains("'size' cannot be read back"));
}

#[test]
fn a_driver_whose_graphs_cannot_overlap_gets_a_warning() {
    crate::spy::OLD_DRIVER.set(true);
    for (option, warnings) in [(("graphs", "1"), 1), (("graphs", "0"), 0), (("arch", "sm_80"), 0)] {
        let runner = Runner::on(Arc::new(Spy(nibble_emulator::open().unwrap())), accumulate(), &[option]);
        let given = runner.warnings.lock().unwrap();
        assert_eq!(given.iter().filter(|warning| warning.contains("CUDA 12.3")).count(), warnings);
    }
}
