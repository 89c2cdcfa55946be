//! Measures how fast a device reads its memory.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use nibble_device::{Device, KernelOrigin, KernelSpec, Memory};
use nibble_ops::{Buffer, Call, Place};

const THREADS: usize = 512;
const LOADS: usize = 8;
const BLOCK_BYTES: usize = THREADS * LOADS * 16;
const REPEATS: usize = 9;

/// Bytes a second: the median of several passes over `bytes`, or over a quarter of that if memory is short.
pub fn read_speed(device: &Arc<dyn Device>, bytes: usize, cache_dir: &Path) -> Result<f64> {
    let memory = Memory::new(device, bytes).or_else(|_| Memory::new(device, bytes / 4))?;
    device.zero(memory.address, memory.bytes)?;
    let blocks = memory.bytes / BLOCK_BYTES;
    let place = Place::from(Buffer::Constant(memory.address));
    let call = Call::new(KernelSpec::new("measure/read.cu", "read_memory"), [blocks, 1, 1], THREADS)
        .reads_vectors("data", place)
        .writes("sink", place)
        .long("loads", LOADS);
    let kernel = device.compile(&[&call.checked_kernel()], device.info().arch, &KernelOrigin::embedded(cache_dir))?[0];
    let launch = call.bound(kernel)?;
    let mut times = device.launch_timed(&vec![launch; REPEATS])?;
    times.sort();
    Ok((blocks * BLOCK_BYTES) as f64 / times[REPEATS / 2].as_secs_f64())
}
