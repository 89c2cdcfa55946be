//! Work that is done beside the steps: compiling, planning in parallel, and recording behind an eager step.

use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use nibble_device::KernelSpec;

use crate::harness::{Bound, Runner, graph};
use crate::spy::{ALLOCATIONS, Spy};
use crate::{STEPS, spied};

struct Compilations {
    /// Each kernel's name, with that of the thread that asked for it.
    begun: Vec<(String, String)>,
    /// The kernel that cannot finish for now.
    held: &'static str,
}

static COMPILATIONS: Mutex<Compilations> = Mutex::new(Compilations { begun: Vec::new(), held: "" });
static CHANGED: Condvar = Condvar::new();

fn change(edit: impl FnOnce(&mut Compilations)) {
    edit(&mut COMPILATIONS.lock().unwrap());
    CHANGED.notify_all();
}

fn wait_until(is_done: impl Fn(&Compilations) -> bool) {
    let waited =
        CHANGED.wait_timeout_while(COMPILATIONS.lock().unwrap(), Duration::from_secs(600), |all| !is_done(all));
    let timed_out = waited.unwrap().1.timed_out();
    assert!(!timed_out);
}

/// [`Spy`] calls this before it compiles.
pub fn note(specs: &[&KernelSpec]) {
    let thread = thread::current().name().unwrap_or_default().to_owned();
    change(|all| all.begun.extend(specs.iter().map(|spec| (spec.name.clone(), thread.clone()))));
    wait_until(|all| specs.iter().all(|spec| spec.name != all.held));
}

#[test]
fn a_step_that_waits_for_a_kernel_holds_up_no_other() {
    let nodes: [(_, &[_], _); 2] = [("Add", &["a", "a"], "y"), ("Sub", &["b", "b"], "z")];
    let runner = spied(graph(&["a", "b"], &nodes, &["y", "z"]));
    change(|all| all.held = "sub");
    thread::scope(|scope| {
        let waiting = scope.spawn(|| runner.run(&[&[1], &[5]], 2).unwrap());
        wait_until(|all| all.begun.iter().any(|(kernel, _)| kernel == "sub"));
        // With an empty `b` there is no subtraction.
        assert_eq!(runner.run(&[&[4], &[]], 2).unwrap(), [vec![8], vec![]]);
        assert!(!waiting.is_finished());
        change(|all| all.held = "");
        assert_eq!(waiting.join().unwrap(), [[2], [0]]);
    });
}

#[test]
fn a_decoders_kernels_are_compiled_before_any_step() {
    let mut graph = graph(&["input_ids"], &[("Neg", &["input_ids"], "y")], &["y"]);
    graph.values[graph.inputs[0].0].shape = Some(vec![None]);
    let runner = Runner::on(Arc::new(Spy(nibble_emulator::open().unwrap())), graph, &[("compile_ahead", "1")]);
    wait_until(|all| all.begun.contains(&("neg".into(), "nibble-compile".into())));
    assert_eq!(runner.run(&[&[1, 2]], 1).unwrap(), [[-1, -2]]);
}

#[test]
fn the_step_after_a_prompt_is_planned_with_it() {
    // Both inputs have a token axis, so a next step in which only one had shrunk would not be found again.
    let names = ["input_ids", "position_ids"];
    let allocations = [("0", 64), ("1", 64), ("1", 8)].map(|(ahead, prompt)| {
        let graph = graph(&names, &[("Add", &names, "y")], &["y"]);
        let runner = Runner::on(Arc::new(Spy(nibble_emulator::open().unwrap())), graph, &[("compile_ahead", ahead)]);
        let mut bound = Bound::new(&[&[1; 128], &[2; 128]], 1);
        [prompt, 1].map(|tokens| {
            bound.inputs.iter_mut().for_each(|input| input.shape = vec![2, tokens]);
            let before = ALLOCATIONS.get();
            runner.step(&mut bound).unwrap();
            let allocations = ALLOCATIONS.get() - before;
            assert_eq!(bound.outputs[0].elements(), vec![3; 2 * tokens]);
            allocations
        })[1]
    });
    assert!(2 * allocations[1].max(allocations[2]) < allocations[0], "{allocations:?}");
}

/// `y = 151 * x` and then `z = 151 * w`, in 300 launches.
fn two_chains() -> Runner {
    let names: Vec<_> = (0..300).map(|index| format!("v{index}")).collect();
    let source = |index: usize| ["x", "w"][index / 150];
    let inputs =
        |index: usize| [if index.is_multiple_of(150) { source(index) } else { &names[index - 1] }, source(index)];
    let inputs: Vec<_> = (0..300).map(inputs).collect();
    let nodes: Vec<_> = inputs.iter().zip(&names).map(|(inputs, name)| ("Add", &inputs[..], &**name)).collect();
    Runner::new(graph(&["x", "w"], &nodes, &["v149", "v299"]), &[])
}

fn check_chains(runner: &Runner, lengths: [i64; 2]) {
    let [x, w] = lengths.map(|length| Vec::from_iter(1..=length));
    let expected = [&x, &w].map(|input| input.iter().map(|element| 151 * element).collect::<Vec<_>>());
    assert_eq!(runner.run(&[&x, &w], 2).unwrap(), expected, "{lengths:?}");
}

#[test]
fn a_wrong_guess_of_a_shape_changes_no_plan() {
    // The first nodes show only what becomes of x's length, which is right for w in some steps and wrong in others.
    let runner = two_chains();
    for lengths in [[2, 2], [3, 3], [4, 300], [300, 5], [6, 5], [1, 1], [700, 1], [0, 9]] {
        check_chains(&runner, lengths);
    }
}

#[test]
fn a_long_step_is_recorded_and_patched_behind_an_eager_run() {
    let runner = two_chains();
    (0..4).for_each(|_| check_chains(&runner, [2, 2]));
    assert_eq!(runner.counts(STEPS), [3, 1, 1, 0], "so long a graph gets one more step to be instantiated");
    check_chains(&runner, [3, 3]);
    assert_eq!(runner.counts(STEPS), [3, 1, 2, 0], "a graph that is in use is patched at once");
    check_chains(&runner, [3, 0]);
    (0..2).for_each(|_| check_chains(&runner, [2, 2]));
    assert_eq!(runner.counts(STEPS), [5, 1, 3, 0]);

    check_chains(&runner, [3, 0]);
    let patches = runner.counts(["patches"]);
    check_chains(&runner, [4, 4]);
    assert_eq!(runner.counts(["patches"]), patches, "tokens that are new may never come again");
    (0..2).for_each(|_| check_chains(&runner, [4, 4]));
    assert_eq!(runner.counts(["replays"]), [4]);
    assert!(runner.counts(["patches"]) > patches);
}
