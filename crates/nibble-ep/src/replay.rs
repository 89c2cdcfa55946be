//! The option `trust_graph_ids`: ONNX Runtime's own replay, in which a `gpu_graph_id` stands for a run's tensors.
//!
//! ONNX Runtime then skips its checks of names and shapes, which are most of the host's time in a decode step. It also
//! skips `Compute`, so the step is given the shapes and addresses that the first run with that id had.
//!
//! ONNX Runtime waits for such a replay. A client that runs ahead gives a run an id with the entry `nibble.keep`
//! instead, and repeats it through `nibble_queue_repeat`.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result, ensure};
use nibble_device::Address;
use nibble_engine::{Arguments, ProgramId};

use crate::lock;
use crate::run::Runner;

const MOST_IDS: usize = 1024;

/// The sessions that have kept a run, by their numbers in the statistics.
static KEEPERS: Mutex<BTreeMap<u64, Weak<Runner>>> = Mutex::new(BTreeMap::new());

/// Reads the entry `nibble.keep`, and lets [`keeper`] find the session.
pub fn keep(runner: &Arc<Runner>, entry: &[u8]) -> Result<c_int> {
    let id = str::from_utf8(entry).ok().and_then(|id| id.parse().ok()).filter(|&id| id >= 0);
    let id =
        id.with_context(|| format!("bad value '{}' for nibble.keep: it takes a number from 0", entry.escape_ascii()))?;
    ensure!(!runner.session.trusts_graph_ids(), "nibble.keep cannot be combined with trust_graph_ids");
    ensure!(runner.session.is_whole(), "a run of a graph that is split with another provider cannot be kept");
    let mut keepers = lock(&KEEPERS);
    keepers.retain(|_, runner| runner.strong_count() > 0);
    keepers.insert(runner.session.id(), Arc::downgrade(runner));
    Ok(id)
}

pub fn keeper(session: u64) -> Result<Arc<Runner>> {
    let runner = lock(&KEEPERS).get(&session).and_then(Weak::upgrade);
    runner.with_context(|| format!("no live session {session} has kept a run"))
}

/// The tensors of one step.
#[derive(Default)]
pub struct Tensors {
    inputs: Vec<(Vec<usize>, Address)>,
    outputs: Vec<(Vec<usize>, Address)>,
}

impl Arguments for &Tensors {
    fn input(&mut self, index: usize) -> Result<(&[usize], Address)> {
        Ok((&self.inputs[index].0, self.inputs[index].1))
    }

    fn output(&mut self, index: usize, shape: &[usize]) -> Result<Address> {
        let (first, address) = &self.outputs[index];
        ensure!(first == shape, "output {index} has the shape {shape:?}, but had {first:?} under this gpu_graph_id");
        Ok(*address)
    }
}

/// Passes a step's tensors on, and notes them.
pub struct Noting<'a> {
    pub arguments: &'a mut dyn Arguments,
    /// Whether all tensors so far are the caller's own, on the device.
    pub is_bound: &'a dyn Fn() -> bool,
    pub tensors: Tensors,
}

impl Arguments for Noting<'_> {
    fn input(&mut self, index: usize) -> Result<(&[usize], Address)> {
        let (shape, address) = self.arguments.input(index)?;
        // A step that had to wait for kernels starts again.
        self.tensors.inputs.truncate(index);
        self.tensors.inputs.push((shape.to_vec(), address));
        Ok((shape, address))
    }

    fn output(&mut self, index: usize, shape: &[usize]) -> Result<Address> {
        let address = self.arguments.output(index, shape)?;
        ensure!(
            (self.is_bound)(),
            "under trust_graph_ids, bind every input and output to GPU memory, or give the run gpu_graph_id = -1; \
             nibble.keep needs such a binding too"
        );
        self.tensors.outputs.push((shape.to_vec(), address));
        Ok(address)
    }
}

#[derive(Default)]
pub struct Replays(Mutex<BTreeMap<c_int, (ProgramId, Arc<Tensors>)>>);

impl Replays {
    pub fn check_room(&self, id: c_int) -> Result<()> {
        let fits = self.has(id) || lock(&self.0).len() < MOST_IDS;
        ensure!(fits, "trust_graph_ids allows {MOST_IDS} values of gpu_graph_id, and nibble.keep as many");
        Ok(())
    }

    pub fn add(&self, id: c_int, program: ProgramId, tensors: Tensors) {
        lock(&self.0).insert(id, (program, Arc::new(tensors)));
    }

    pub fn has(&self, id: c_int) -> bool {
        lock(&self.0).contains_key(&id)
    }

    pub fn get(&self, id: c_int) -> Result<(ProgramId, Arc<Tensors>)> {
        lock(&self.0).get(&id).cloned().with_context(|| format!("no run has had the id {id}"))
    }
}
