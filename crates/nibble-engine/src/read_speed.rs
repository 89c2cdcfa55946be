//! Measures how fast a device reads its memory.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use nibble_device::{Device, KernelOrigin, KernelSpec, Launch};

use crate::memory::Memory;

const THREADS: usize = 512;
const LOADS: usize = 8;
const BLOCK_BYTES: usize = THREADS * LOADS * 16;
const REPEATS: usize = 9;

/// Bytes a second: the median of several passes over `bytes`, or over a quarter of that if memory is short.
pub fn read_speed(device: &Arc<dyn Device>, bytes: usize, cache_dir: &Path) -> Result<f64> {
    let memory = Memory::new(device, bytes).or_else(|_| Memory::new(device, bytes / 4))?;
    device.zero(memory.address, memory.bytes)?;
    let blocks = memory.bytes / BLOCK_BYTES;
    let spec = KernelSpec::new("measure/read.cu", "read_memory");
    let launch = Launch {
        kernel: device.compile(&[&spec], device.info().arch, &KernelOrigin::embedded(cache_dir))?[0],
        grid: [blocks.try_into()?, 1, 1],
        threads: THREADS as u32,
        shared_bytes: 0,
        overlap: false,
        params: [memory.address, memory.address, LOADS as u64].map(u64::to_le_bytes).concat(),
    };
    let mut times = device.launch_timed(&vec![launch; REPEATS])?;
    times.sort();
    Ok((blocks * BLOCK_BYTES) as f64 / times[REPEATS / 2].as_secs_f64())
}
