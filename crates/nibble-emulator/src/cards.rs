//! The GPUs that the emulator can present. Only their resources and their architecture are imitated.

use std::env;

use anyhow::{Context, Result};
use nibble_device::DeviceInfo;

use crate::stacks::MAX_WORKERS;

const CARD: &str = "NIBBLE_EMULATOR_GPU";
const MULTIPROCESSORS: &str = "NIBBLE_EMULATOR_SMS";

struct Card {
    name: &'static str,
    arch: u32,
    multiprocessors: usize,
    /// Of one multiprocessor.
    shared_kib: usize,
    memory_bytes_per_ns: usize,
}

/// A small Hopper, on which grids have few blocks.
const DEFAULT: Card = Card { name: "", arch: 90, multiprocessors: 4, shared_kib: 228, memory_bytes_per_ns: 0 };

const CARDS: [Card; 5] = [
    Card { name: "a100", arch: 80, multiprocessors: 108, shared_kib: 164, memory_bytes_per_ns: 2039 },
    Card { name: "h100", arch: 90, multiprocessors: 132, shared_kib: 228, memory_bytes_per_ns: 3352 },
    Card { name: "rtx3090", arch: 86, multiprocessors: 82, shared_kib: 100, memory_bytes_per_ns: 936 },
    Card { name: "rtx4090", arch: 89, multiprocessors: 128, shared_kib: 100, memory_bytes_per_ns: 1008 },
    Card { name: "rtx5090", arch: 120, multiprocessors: 170, shared_kib: 100, memory_bytes_per_ns: 1792 },
];

/// The device that the environment asks for.
pub fn presented() -> Result<DeviceInfo> {
    let variable = |name| env::var_os(name).filter(|text| !text.is_empty());
    let card = match variable(CARD) {
        None => &DEFAULT,
        Some(text) => CARDS.iter().find(|card| text.eq_ignore_ascii_case(card.name)).with_context(|| {
            format!("{CARD} is {text:?}, but must be one of {}", CARDS.map(|card| card.name).join(", "))
        })?,
    };
    let multiprocessors = match variable(MULTIPROCESSORS) {
        None => card.multiprocessors,
        Some(text) => (text.to_str().and_then(|text| text.parse().ok()).filter(|count| (1..=1024).contains(count)))
            .with_context(|| format!("{MULTIPROCESSORS} is {text:?}, but must be a number from 1 to 1024"))?,
    };
    Ok(DeviceInfo {
        name: "emulator".into(),
        driver: "none".into(),
        arch: card.arch,
        multiprocessors,
        shared_per_block: (card.shared_kib - 1) << 10,
        shared_per_multiprocessor: card.shared_kib << 10,
        memory_bytes_per_ns: card.memory_bytes_per_ns,
        warpgroup_mma: false,
        cluster_stores: false,
        cooperates: multiprocessors <= MAX_WORKERS,
    })
}
