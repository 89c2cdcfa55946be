//! Per-kernel times, written as a Chrome trace.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use nibble_device::{Device, Launch, Memory};
use serde_json::json;

use crate::binding::{Binding, Origin};
use crate::kernels::{Name, NameId};
use crate::model::Model;

struct Event {
    kernel: Arc<str>,
    node: Arc<str>,
    step: u64,
    bytes: usize,
    start: Duration,
    length: Duration,
    /// For a phase of the one-kernel step: the part of `length` until the last block had its inputs, where that is known.
    phase: Option<Option<Duration>>,
}

pub(crate) struct Profile {
    origin: Instant,
    steps: u64,
    events: Vec<Event>,
}

impl Profile {
    /// Later steps are left out, so that a forgotten option cannot fill the memory.
    const MAX_EVENTS: usize = 2_000_000;

    pub fn new() -> Self {
        Self { origin: Instant::now(), steps: 0, events: Vec::new() }
    }

    /// Runs a step one launch at a time. In the trace its launches follow each other without gaps.
    pub fn run(&mut self, device: &Arc<dyn Device>, binding: &Binding, model: &Model, names: &[Name]) -> Result<()> {
        let (mut start, mut launches) = (self.origin.elapsed(), binding.launches.clone());
        let attach = |(launch, origin): (&mut Launch, &Origin)| {
            origin.phases.as_ref().map(|phases| Stamps::attach(device, launch, phases.len())).transpose()
        };
        let stamps = launches.iter_mut().zip(&binding.origins).map(attach).collect::<Result<Vec<_>>>()?;
        let (lengths, step) = (device.launch_timed(&launches)?, self.steps);
        self.steps += 1;
        if self.events.len() >= Self::MAX_EVENTS {
            return Ok(());
        }
        let mut add = |name: NameId, node: usize, bytes, length, phase| {
            let (kernel, node) = (names[name.0].kernel.clone(), model.nodes[node].name.clone());
            self.events.push(Event { kernel, node, step, bytes, start, length, phase });
            start += length;
        };
        for ((origin, length), stamps) in binding.origins.iter().zip(lengths).zip(stamps) {
            let Some((phases, stamps)) = origin.phases.as_ref().zip(stamps) else {
                add(origin.name, origin.node, origin.traffic, length, None);
                continue;
            };
            // The launch keeps the time that no phase accounts for.
            let times = stamps.times(&**device)?;
            add(origin.name, origin.node, 0, length.saturating_sub(times.iter().map(|time| time.0).sum()), None);
            for (phase, (length, wait)) in phases.iter().zip(times) {
                add(phase.name, phase.node, phase.traffic, length, Some(wait));
            }
        }
        Ok(())
    }

    pub fn write(&self, path: &Path, session: u64) -> Result<()> {
        let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
        let mut file = BufWriter::new(File::create(path)?);
        write!(file, "{{\"traceEvents\":[")?;
        for (index, event) in self.events.iter().enumerate() {
            let mut object = json!({
                "name": *event.kernel,
                "ph": "X",
                "ts": microseconds(event.start),
                "dur": microseconds(event.length),
                "pid": std::process::id(),
                "tid": session,
                "args": {"step": event.step, "node": *event.node, "bytes": event.bytes},
            });
            if let Some(wait) = event.phase {
                object["cat"] = "phase".into();
                object["args"]["wait"] = json!(wait.map(microseconds));
            }
            write!(file, "{}\n{object}", if index == 0 { "" } else { "," })?;
        }
        writeln!(file, "\n]}}")?;
        Ok(file.flush()?)
    }
}

/// The clock's readings in the one-kernel step: for each phase and block, when it had its inputs and when it was done.
struct Stamps {
    memory: Memory,
    blocks: usize,
}

impl Stamps {
    /// Makes the launch write them. Its first parameter says where.
    fn attach(device: &Arc<dyn Device>, launch: &mut Launch, phases: usize) -> Result<Self> {
        let blocks = launch.grid[0] as usize;
        let memory = Memory::new(device, phases * blocks * size_of::<[u32; 2]>())?;
        device.zero(memory.address, memory.bytes)?;
        launch.params[..8].copy_from_slice(&memory.address.to_le_bytes());
        Ok(Self { memory, blocks })
    }

    /// Each phase's length and wait. It lasts from the end of the one before in all blocks to its own, and at
    /// least a nanosecond, so that a viewer shows it.
    fn times(&self, device: &dyn Device) -> Result<Vec<(Duration, Option<Duration>)>> {
        let mut bytes = vec![0; self.memory.bytes];
        device.download(&mut bytes, self.memory.address)?;
        let stamps: Vec<u32> = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        // The clock wraps around, and a block without work leaves a zero.
        let first = stamps.iter().copied().find(|&stamp| stamp != 0).unwrap_or(0);
        let last = |phase: &[u32], which: usize| {
            let taken = phase[which..].iter().step_by(2).filter(|&&stamp| stamp != 0);
            taken.map(|stamp| stamp.wrapping_sub(first).cast_signed()).max()
        };
        let mut before = 0;
        let time = |phase: &[u32]| {
            let since = |stamp: i32| Duration::from_nanos(stamp.saturating_sub(before).try_into().unwrap_or(0));
            let (had_inputs, done) = (last(phase, 0), last(phase, 1).unwrap_or(0).max(before + 1));
            let time = (since(done), had_inputs.map(since));
            before = done;
            time
        };
        Ok(stamps.chunks(2 * self.blocks).map(time).collect())
    }
}
