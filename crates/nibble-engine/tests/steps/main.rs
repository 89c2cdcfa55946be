//! Whole steps on the emulator: plans, recordings, faults and claims.

mod ahead;
mod harness;
mod library;
mod spy;
mod streams;

use std::sync::Arc;

use harness::{Bound, Runner, Tensor, graph};
use nibble_engine::{RunMode, claim};
use nibble_graph::Graph;
use spy::{ALLOCATIONS, FAIL_PATCHES, Spy};

const STEPS: [&str; 4] = ["eager_steps", "captures", "replays", "fallbacks"];

/// `y = x + a * a`, in two launches.
fn accumulate() -> Graph<'static> {
    graph(&["x", "a"], &[("Mul", &["a", "a"], "square"), ("Add", &["x", "square"], "y")], &["y"])
}

/// Adds 4 and 9 in place, so that the result tells how often a step ran.
fn in_place() -> Bound {
    let mut bound = Bound::new(&[&[0, 0], &[2, 3]], 0);
    bound.outputs.push(bound.inputs[0].clone());
    bound
}

fn spied(graph: Graph<'_>) -> Runner {
    Runner::on(Arc::new(Spy(nibble_emulator::open().unwrap())), graph, &[])
}

#[test]
fn every_step_runs_once_however_it_is_launched() {
    for (option, expected) in
        [(("graphs", "1"), [1, 1, 4, 0]), (("graphs", "0"), [5, 0, 0, 0]), (("fail_capture", "1"), [5, 0, 0, 4])]
    {
        let (runner, mut bound) = (Runner::new(accumulate(), &[option]), in_place());
        (0..5).for_each(|_| runner.step(&mut bound).unwrap());
        assert_eq!(bound.outputs[0].elements(), [20, 45]);
        assert_eq!(runner.counts(STEPS), expected);
        let total = |key| runner.statistics()[key].as_object().unwrap().values().flat_map(|n| n.as_u64()).sum::<u64>();
        assert_eq!((total("kernels"), total("fallback_reasons")), (10, expected[3]));
        assert_eq!(runner.warnings.lock().unwrap().len(), usize::from(expected[3] > 0));
    }
}

#[test]
fn a_run_can_opt_out_of_graphs() {
    let (runner, mut bound) = (Runner::new(accumulate(), &[]), in_place());
    for graphs in [false, false, true, true, false, true] {
        runner.session.run(runner.program, &mut bound, RunMode { graphs, synchronize: true }).unwrap();
    }
    assert_eq!(runner.counts(STEPS), [4, 1, 2, 0]);
    assert_eq!(bound.outputs[0].elements(), [24, 54]);
}

#[test]
fn only_launches_that_differ_are_patched() {
    let (runner, mut bound) = (Runner::new(accumulate(), &[]), Bound::new(&[&[1, 1], &[2, 3]], 1));
    (0..3).for_each(|_| runner.step(&mut bound).unwrap());
    bound.inputs[0] = Tensor::new(&[100, 200]);
    runner.step(&mut bound).unwrap();
    assert_eq!(bound.outputs[0].elements(), [104, 209]);
    assert_eq!(runner.counts(["captures", "replays", "patches"]), [1, 3, 1]);
}

#[test]
fn a_recording_catches_up_with_changes_that_it_missed() {
    let (runner, mut bound) = (Runner::new(accumulate(), &[]), Bound::new(&[&[1, 1], &[2, 3]], 1));
    (0..2).for_each(|_| runner.step(&mut bound).unwrap());
    bound.inputs[1] = Tensor::new(&[4, 5]);
    runner.session.run(runner.program, &mut bound, RunMode { graphs: false, synchronize: true }).unwrap();
    bound.inputs[0] = Tensor::new(&[100, 200]);
    runner.step(&mut bound).unwrap();
    assert_eq!(bound.outputs[0].elements(), [116, 225]);
    assert_eq!(runner.counts(["replays", "patches"]), [2, 2]);
}

#[test]
fn a_failed_patch_falls_back_and_records_again() {
    let (runner, mut first, mut second) = (spied(accumulate()), in_place(), in_place());
    (0..2).for_each(|_| runner.step(&mut first).unwrap());
    FAIL_PATCHES.set(true);
    (0..3).for_each(|_| runner.step(&mut second).unwrap());
    FAIL_PATCHES.set(false);
    assert_eq!(second.outputs[0].elements(), [12, 27]);
    assert_eq!(first.outputs[0].elements(), [8, 18]);
    assert_eq!(runner.counts(["captures", "fallbacks", "invalidations"]), [2, 1, 1]);
}

#[test]
fn shapes_may_grow_shrink_and_return() {
    let runner = Runner::new(accumulate(), &[]);
    for length in [1, 2, 3, 33, 34, 1000, 0, 3, 4000, 5, 6, 7, 1, 1000] {
        let x: Vec<i64> = (0..length).collect();
        assert_eq!(runner.run(&[&x, &x], 1).unwrap(), [x.iter().map(|x| x + x * x).collect::<Vec<_>>()]);
    }
    assert!(runner.counts(["patches"])[0] > 0);
}

#[test]
fn the_least_recently_used_recording_is_evicted() {
    for (capacity, expected) in [("1", [3, 2]), ("2", [2, 0])] {
        // With an empty `b` the second launch is left out, which makes another sequence.
        let nodes: [(_, &[_], _); 2] = [("Add", &["a", "a"], "y"), ("Add", &["b", "b"], "z")];
        let runner = Runner::new(graph(&["a", "b"], &nodes, &["y", "z"]), &[("graph_cache", capacity)]);
        for b in [&[1i64][..], &[1], &[], &[], &[1], &[1]] {
            assert_eq!(runner.run(&[&[4], b], 2).unwrap(), [vec![8], b.iter().map(|b| 2 * b).collect()]);
        }
        assert_eq!(runner.counts(["captures", "invalidations"]), expected);
    }
}

#[test]
fn a_replayed_step_allocates_nothing() {
    let (runner, mut first, mut second) = (spied(accumulate()), in_place(), in_place());
    let before = ALLOCATIONS.get();
    (0..2).for_each(|_| runner.step(&mut first).unwrap());
    let warm = ALLOCATIONS.get();
    assert!(warm > before, "the first steps do allocate, and the counter sees it");
    (0..3).for_each(|_| runner.step(&mut first).unwrap());
    (0..3).for_each(|_| runner.step(&mut second).unwrap());
    assert_eq!(ALLOCATIONS.get(), warm);
    assert_eq!(runner.counts(["replays", "patches"]), [7, 2]);
}

#[test]
fn every_kind_of_value_can_be_an_output() {
    let nodes: [(_, &[_], _); 3] =
        [("Add", &["x", "x"], "sum"), ("Shape", &["x"], "shape"), ("Reshape", &["sum", "shape"], "view")];
    let runner = Runner::new(graph(&["x"], &nodes, &["sum", "sum", "view", "shape", "x", "table"]), &[]);
    for x in [&[1, 2][..], &[3, 4], &[5, 6, 7]] {
        let sum: Vec<i64> = x.iter().map(|x| 2 * x).collect();
        assert_eq!(runner.run(&[x], 6).unwrap(), [&sum, &sum, &sum, &[x.len() as i64][..], x, &[10, 20, 30]]);
    }
}

#[test]
fn a_shape_may_depend_on_the_elements_of_an_input() {
    let nodes: [(_, &[_], _); 2] = [("Add", &["half", "half"], "shape"), ("Reshape", &["x", "shape"], "y")];
    let runner = Runner::new(graph(&["x", "half"], &nodes, &["y"]), &[]);
    let mut bound = Bound::new(&[&[7; 8], &[1, 2]], 1);
    (0..3).for_each(|_| runner.step(&mut bound).unwrap());
    assert_eq!(bound.outputs[0].shape, [2, 4]);
    nibble_emulator::open()
        .unwrap()
        .upload(bound.inputs[1].address, &[2i64, 1].map(i64::to_le_bytes).concat())
        .unwrap();
    runner.step(&mut bound).unwrap();
    assert_eq!((&bound.outputs[0].shape, bound.outputs[0].elements()), (&vec![4, 2], vec![7; 8]));
    let error = format!("{:#}", runner.run(&[&[7; 8], &[3, 3]], 1).unwrap_err());
    assert!(error.starts_with("node 'make_y' (Reshape)"), "{error}");
}

#[test]
fn a_node_whose_result_a_shape_needs_is_left_out_unless_the_host_can_evaluate_it() {
    let mut graph = graph(&["x", "real"], &[("Cast", &["real"], "shape"), ("Reshape", &["x", "shape"], "y")], &["y"]);
    graph.nodes[0].attributes.insert("to".into(), nibble_graph::Attribute::Int(7));
    let target = Runner::new(accumulate(), &[]).session.target().clone();
    assert_eq!(claim(&graph, &[], &target).unwrap().groups, [[0, 1]]);
    graph.values[graph.inputs[1].0].dtype = nibble_graph::DataType::F32;
    let claim = claim(&graph, &[], &target).unwrap();
    assert_eq!(claim.groups, [[1]]);
    assert!(claim.declined.to_string().starts_with("1 x Cast (a shape depends"), "{}", claim.declined);
}

#[test]
fn a_fault_is_reported_once_and_the_next_step_is_right() {
    let runner = Runner::new(graph(&["ids"], &[("Gather", &["table", "ids"], "y")], &["y"]), &[]);
    let is_the_fault = |error: anyhow::Error| {
        let message = format!("{error:#}");
        assert!(message.contains("node 'make_y' (Gather)") && message.contains("77"), "{message}");
    };
    let unsynchronized = || {
        let mode = RunMode { graphs: true, synchronize: false };
        runner.session.run(runner.program, &mut Bound::new(&[&[0, 77]], 1), mode).unwrap();
    };
    for _ in 0..2 {
        is_the_fault(runner.run(&[&[0, 77]], 1).unwrap_err());
        assert_eq!(runner.run(&[&[2, 0]], 1).unwrap(), [[30, 10]]);
    }
    unsynchronized();
    is_the_fault(runner.session.synchronize().unwrap_err());
    unsynchronized();
    is_the_fault(runner.run(&[&[2, 0]], 1).unwrap_err());
    assert_eq!(runner.run(&[&[1, 1]], 1).unwrap(), [[20, 20]]);
    assert_eq!(runner.counts(["eager_steps"]), [1]);
}

#[test]
fn a_step_that_comes_before_the_wait_for_another_is_not_given_its_fault() {
    let runner = Runner::new(graph(&["ids"], &[("Gather", &["table", "ids"], "y")], &["y"]), &[]);
    let start = |id| runner.session.start(runner.program, &mut Bound::new(&[&[id]], 1), RunMode::DEFAULT);
    let wait = |ticket: Option<_>| runner.session.wait(ticket.unwrap()).map_err(|error| format!("{error:#}"));
    assert_eq!(wait(start(1).unwrap()), Ok(()));
    assert!(wait(start(77).unwrap()).unwrap_err().contains("77"));
    let overtaken = start(88).unwrap();
    assert_eq!(runner.run(&[&[2]], 1).unwrap(), [[30]]);
    assert!(wait(overtaken).unwrap_err().contains("88"));
    assert!(start(99).is_err(), "from then on, steps wait at once");
}

#[test]
fn threads_share_a_session() {
    let runner = &Runner::new(accumulate(), &[]);
    std::thread::scope(|scope| {
        for thread in 1..=8 {
            scope.spawn(move || {
                let x = vec![thread; thread as usize];
                (0..20).for_each(|_| {
                    assert_eq!(runner.run(&[&x, &x], 1).unwrap()[0], vec![thread + thread * thread; x.len()])
                });
            });
        }
    });
    assert_eq!(runner.counts(["eager_steps", "replays"]).iter().sum::<u64>(), 160);
}

#[test]
fn a_profile_has_an_event_for_each_launch() {
    let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/steps-profile.json");
    let (runner, mut bound) = (Runner::new(accumulate(), &[("profile", path)]), in_place());
    (0..2).for_each(|_| runner.step(&mut bound).unwrap());
    assert!(runner.session.finish().is_empty());
    assert_eq!(bound.outputs[0].elements(), [8, 18]);
    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter().map(|event| &event["args"]);
    let seen: Vec<_> = events.map(|args| (args["step"].as_u64().unwrap(), args["node"].as_str().unwrap())).collect();
    assert_eq!(seen, [(0, "make_square"), (0, "make_y"), (1, "make_square"), (1, "make_y")]);
}
