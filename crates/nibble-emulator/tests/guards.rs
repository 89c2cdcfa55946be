//! Each of the emulator's guards fires on a kernel that is wrong, and stays quiet on its nearest correct neighbour.

mod common;

use std::sync::Arc;

use anyhow::Result;
use nibble_device::{Device, KernelOrigin, KernelSpec, Launch};

const POISON: u32 = u32::MAX;

fn device() -> Arc<dyn Device> {
    nibble_emulator::open().unwrap()
}

fn mistake(case: &str) -> Launch {
    common::compile(&*device(), KernelSpec::new("selftest/mistakes.cu", "culprit").with("CASE", case))
}

/// With eight sevens as input and four words of output.
fn run(launch: &Launch, count: i32) -> Result<Vec<u32>> {
    common::run(&*device(), launch, &[7; 8], 4, count as u32)
}

#[track_caller]
fn assert_reports<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains("kernel culprit") && message.contains(cause), "{message}");
}

#[test]
fn new_memory_is_poisoned() {
    let device = device();
    assert_eq!(common::download(&*device, device.allocate(12).unwrap(), 3), [POISON; 3]);
    assert_eq!(run(&Launch { grid: [4, 1, 1], ..mistake("read_fresh_shared") }, 0).unwrap(), [POISON; 4]);
}

#[test]
fn both_ends_of_an_allocation_are_guarded() {
    let launch = mistake("write_global");
    assert_reports(run(&launch, 4), "a write outside an allocation, at offset 16 of 16 bytes");
    assert_reports(run(&launch, -1), "a write outside an allocation, at offset -4 of 16 bytes");
    assert_reports(run(&launch, 64), "outside device memory: offset 256 of an allocation of 16 bytes");
    assert_reports(device().launch(&[Launch { params: common::params(0, 0, 0), ..launch.clone() }]), "0x0 is in no");
    assert_eq!(run(&launch, 3).unwrap(), [0, 0, 0, 1]);
}

#[test]
fn both_ends_of_shared_memory_are_guarded() {
    let launch = Launch { shared_bytes: 100, ..mistake("write_shared") };
    assert_reports(run(&launch, 25), "a write outside shared memory, at offset 100 of 100 bytes");
    assert_reports(run(&launch, -1), "a write outside shared memory, at offset -4");
    assert_reports(run(&launch, 256), "outside shared memory: offset 1024 of 100 bytes");
    run(&launch, 24).unwrap();
}

#[test]
fn addresses_are_checked() {
    for (case, good, bad, cause) in [
        ("load_vector", 4, 1, "a misaligned access"),
        ("copy_from", 4, 2, "not aligned to 16"),
        ("copy_from", 4, 8, "copy_async of 16 bytes reaches outside device memory"),
        ("copy_to", 4, 2, "copy_async: shared offset 8 is not aligned to 16"),
        ("copy_to", 252, 256, "copy_async reaches outside shared memory"),
        ("load_rows", 4, 2, "load_matrices: shared offset 8 is not aligned to 16"),
        ("load_rows", 252, 256, "load_matrices reaches outside shared memory"),
        ("divide", 1, 0, "division by zero"),
    ] {
        assert_reports(run(&mistake(case), bad), cause);
        run(&mistake(case), good).unwrap();
    }
}

#[test]
fn copies_land_only_when_awaited() {
    assert_eq!(run(&mistake("read_copy_early"), 0).unwrap(), [POISON, POISON, 7, 0]);
    assert_eq!(run(&mistake("read_bulk_early"), 16).unwrap(), [POISON, 7, 0, 0]);
    assert_reports(run(&mistake("leave_bulk_copy"), 16), "a bulk copy that no thread has awaited");
}

#[test]
fn a_missing_barrier_shows_in_one_of_two_blocks() {
    for reader in [1, 32] {
        let launch = Launch { grid: [2, 1, 1], threads: 64, ..mistake("skip_barrier") };
        assert_eq!(run(&launch, reader).unwrap(), [5, POISON, 0, 0]);
    }
}

#[test]
fn threads_that_cannot_meet_are_reported() {
    assert_reports(run(&mistake("read_bulk_early"), 32), "deadlock: threads 0-0 at barrier_await");
    assert_reports(run(&mistake("skip_init"), 0), "the barrier is not initialised");
    assert_reports(run(&mistake("shuffle_apart"), 0), "threads 8-31 at the kernel's end");
    assert_reports(run(&mistake("shuffle_apart"), 1), "divergent: threads 0-7 at shuffle");
}

#[test]
fn launches_are_checked() {
    let good = mistake("write_shared");
    let changed = |change: fn(&mut Launch)| {
        let mut launch = Launch { params: common::params(0, 0, 0), ..good.clone() };
        change(&mut launch);
        device().launch(&[launch])
    };
    changed(|launch| launch.params.resize(24, 0)).unwrap();
    changed(|launch| launch.shared_bytes = 227 << 10).unwrap();
    assert_reports(changed(|launch| launch.grid[1] = 2), "block [0, 1, 0]: the block never calls await_previous");
    assert_reports(changed(|launch| launch.grid[2] = 0), "empty or too large");
    assert_reports(changed(|launch| launch.shared_bytes = (227 << 10) + 1), "bytes of shared memory");
    assert_reports(changed(|launch| launch.threads = 96), "up to 64 threads");
    assert_reports(changed(|launch| launch.threads = 48), "whole warps");
    assert_reports(changed(|launch| launch.params.truncate(16)), "16 bytes of parameters, but its Params has 24");
    assert_reports(changed(|launch| launch.params.resize(28, 0)), "28 bytes of parameters, but its Params has 24");
}

#[test]
fn the_host_is_checked_too() {
    let device = device();
    let address = device.allocate(10).unwrap();
    assert!(device.upload(address + 1, &[0; 10]).unwrap_err().to_string().contains("outside device memory"));
    assert!(device.copy(address, address + 2, 4).unwrap_err().to_string().contains("overlap"));
    assert!(device.free(address + 1).unwrap_err().to_string().contains("not the start of a live allocation"));
}

#[test]
fn a_compiler_error_names_the_variant_and_the_place() {
    let spec = KernelSpec::new("selftest/mistakes.cu", "culprit").with("CASE", "absent");
    let message = device()
        .compile(&[&spec], 90, &KernelOrigin::embedded(tempfile::tempdir().unwrap().path()))
        .unwrap_err()
        .to_string();
    assert!(message.contains("CASE=absent") && message.contains("selftest/mistakes.cu:"), "{message}");
}

#[test]
fn kernels_run_without_a_writable_cache() {
    let (device, file) = (device(), tempfile::NamedTempFile::new().unwrap());
    let spec = KernelSpec::new("selftest/mistakes.cu", "uncached").with("CASE", "write_global");
    let kernel = device.compile(&[&spec], 80, &KernelOrigin::embedded(file.path())).unwrap()[0];
    assert_eq!(run(&Launch { kernel, ..mistake("write_global") }, 1).unwrap(), [0, 1, 0, 0]);
}
