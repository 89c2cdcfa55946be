//! Launches the kernels in `kernels/selftest/`, which share one `Params`.

use std::path::Path;

use anyhow::Result;
use nibble_device::{Address, Device, KernelOrigin, KernelSpec, Launch};

/// One block of one warp with 1 KiB of shared memory, its parameters still to be set.
pub fn compile(device: &dyn Device, spec: KernelSpec) -> Launch {
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("selftest");
    let kernel = device.compile(&[&spec], device.info().arch, &KernelOrigin::embedded(cache)).unwrap()[0];
    Launch { kernel, grid: [1; 3], threads: 32, shared_bytes: 1024, overlap: false, params: Vec::new() }
}

/// Leaves out the struct's tail padding.
pub fn params(input: Address, output: Address, count: u32) -> Vec<u8> {
    [&input.to_le_bytes()[..], &output.to_le_bytes(), &count.to_le_bytes()].concat()
}

pub fn upload(device: &dyn Device, words: &[u32]) -> Address {
    let address = device.allocate(size_of_val(words)).unwrap();
    device.upload(address, bytemuck::cast_slice(words)).unwrap();
    address
}

pub fn download(device: &dyn Device, address: Address, words: usize) -> Vec<u32> {
    let mut result = vec![0; words];
    device.download(bytemuck::cast_slice_mut(&mut result), address).unwrap();
    result
}

/// Runs a launch on `input`, with `outputs` zeroed words for its results.
pub fn run(device: &dyn Device, launch: &Launch, input: &[u32], outputs: usize, count: u32) -> Result<Vec<u32>> {
    let (input, output) = (upload(device, input), upload(device, &vec![0; outputs]));
    device.launch(&[Launch { params: params(input, output, count), ..launch.clone() }])?;
    let result = download(device, output, outputs);
    device.free(input)?;
    device.free(output)?;
    Ok(result)
}
