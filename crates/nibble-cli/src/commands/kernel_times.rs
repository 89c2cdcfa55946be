//! Sums up the Chrome trace that the `profile` option writes.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
pub struct Event {
    name: String,
    /// In microseconds.
    dur: f64,
    args: EventArgs,
}

#[derive(Deserialize)]
struct EventArgs {
    step: u64,
    node: String,
    bytes: u64,
}

pub struct Trace {
    /// The launches of each step.
    pub steps: Vec<Vec<Event>>,
}

impl Trace {
    pub fn parse(json: &str, expected_steps: usize) -> Result<Self> {
        #[derive(Deserialize)]
        struct File {
            #[serde(rename = "traceEvents")]
            events: Vec<Event>,
        }
        let mut steps = BTreeMap::<u64, Vec<Event>>::new();
        for event in serde_json::from_str::<File>(json).context("cannot read the profile")?.events {
            steps.entry(event.args.step).or_default().push(event);
        }
        let found = steps.len();
        ensure!(found == expected_steps, "the profile holds {found} steps of {expected_steps}; time fewer cases");
        Ok(Self { steps: steps.into_values().collect() })
    }
}

/// The kernels of an average step, the most costly first.
#[derive(Serialize)]
pub struct KernelTimes(Vec<KernelTime>);

/// Launches of one kernel that move the same bytes, so that each projection of a layer has its own line.
#[derive(Serialize)]
struct KernelTime {
    kernel: String,
    /// The first node that launches it.
    node: String,
    launches: f64,
    launch_us: f64,
    launch_bytes: u64,
    share_of_step: f64,
    share_of_read_speed: f64,
}

impl KernelTimes {
    pub fn of(steps: &[Vec<Event>], read_speed: f64) -> Self {
        let mut groups = BTreeMap::<(&str, u64), Vec<&Event>>::new();
        for step in steps {
            // Attention's bytes may grow from step to step, so a launch joins its counterpart in the first step.
            for (index, event) in step.iter().enumerate() {
                let first = steps[0].get(index).filter(|first| first.name == event.name).unwrap_or(event);
                groups.entry((&event.name, first.args.bytes)).or_default().push(event);
            }
        }
        let all_us: f64 = steps.iter().flatten().map(|event| event.dur).sum();
        let summarise = |events: Vec<&Event>| {
            let us: f64 = events.iter().map(|event| event.dur).sum();
            let bytes: u64 = events.iter().map(|event| event.args.bytes).sum();
            KernelTime {
                kernel: events[0].name.clone(),
                node: events[0].args.node.clone(),
                launches: events.len() as f64 / steps.len() as f64,
                launch_us: us / events.len() as f64,
                launch_bytes: bytes / events.len() as u64,
                share_of_step: us / all_us,
                share_of_read_speed: bytes as f64 / us * 1e6 / read_speed,
            }
        };
        let mut times: Vec<_> = groups.into_values().map(summarise).collect();
        times.sort_by(|a, b| b.share_of_step.total_cmp(&a.share_of_step));
        Self(times)
    }
}

impl fmt::Display for KernelTimes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "kernel                    launches    µs each    MB each   of step   of read speed   first node")?;
        for time in &self.0 {
            let (of_step, of_read) = (time.share_of_step * 100.0, time.share_of_read_speed * 100.0);
            write!(f, "{:<25} {:>8.0} {:>10.1} ", time.kernel, time.launches, time.launch_us)?;
            writeln!(f, "{:>10.3} {of_step:>8.1}% {of_read:>14.1}%   {}", time.launch_bytes as f64 / 1e6, time.node)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn launches_group_by_kernel_and_size() {
        let events = [7, 8].into_iter().flat_map(|step| {
            [("gemv", 1.0, 100), ("gemv", 3.0, 100), ("gemv", 5.0, 400), ("attention", 1.0, step * 10)].map(
                |(name, dur, bytes)| json!({"name": name, "dur": dur, "args": {"step": step, "node": "n", "bytes": bytes}}),
            )
        });
        let json = json!({"traceEvents": events.collect::<Vec<_>>()}).to_string();
        assert!(Trace::parse(&json, 3).is_err());
        let times = KernelTimes::of(&Trace::parse(&json, 2).unwrap().steps, 1e8).0;
        let lines: Vec<_> =
            times.iter().map(|t| (t.kernel.as_str(), t.launches, t.launch_us, t.launch_bytes)).collect();
        assert_eq!(lines, [("gemv", 1.0, 5.0, 400), ("gemv", 2.0, 2.0, 100), ("attention", 1.0, 1.0, 75)]);
        assert_eq!((times[0].share_of_step, times[0].share_of_read_speed), (0.5, 0.8));
    }
}
