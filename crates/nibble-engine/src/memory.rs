//! Device memory that a session owns.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nibble_device::{Address, Device, Memory};

/// A session's weights, and the option `gpu_mem_limit`.
pub(crate) struct Budget {
    pub weight_bytes: usize,
    pub limit: Option<usize>,
}

impl Budget {
    /// Refuses to let the session hold `bytes` beside its weights, if that is beyond its limit.
    pub fn admit(&self, bytes: usize) -> Result<()> {
        let (bytes, limit) = (self.weight_bytes + bytes, self.limit.unwrap_or(usize::MAX));
        ensure!(bytes <= limit, "weights and intermediates need {bytes} bytes, but gpu_mem_limit is {limit}");
        Ok(())
    }
}

/// Empties the device's pool on drop.
pub(crate) struct TrimOnDrop(pub Arc<dyn Device>);

impl Drop for TrimOnDrop {
    fn drop(&mut self) {
        // As for freeing.
        let _ = self.0.trim();
    }
}

/// The memory for intermediates. The programs of a session run one at a time, so they share it.
#[derive(Default)]
pub(crate) struct Arena {
    memory: Option<Memory>,
    /// By program: what its last step needed.
    needs: Vec<usize>,
    /// The most that a prepared step needs.
    floor: usize,
}

impl Arena {
    /// An arena is given back when it is larger than this, and than [`Arena::SLACK`] times the need.
    const ALWAYS_KEPT: usize = 64 << 20;
    const SLACK: usize = 4;

    pub fn bytes(&self) -> usize {
        self.memory.as_ref().map_or(0, |memory| memory.bytes)
    }

    /// Keeps this much from now on, so that the arena stays where it is under steps that need no more.
    pub fn keep(&mut self, bytes: usize) {
        self.floor = self.floor.max(bytes);
    }

    /// Makes room for a step of `program` and returns the arena's address, which may have changed.
    pub fn fit(&mut self, device: &Arc<dyn Device>, program: usize, bytes: usize) -> Result<Address> {
        self.needs.resize(self.needs.len().max(program + 1), 0);
        self.needs[program] = bytes;
        let need = self.needs.iter().copied().fold(self.floor, usize::max);
        if !(need..=Self::ALWAYS_KEPT.max(need.saturating_mul(Self::SLACK))).contains(&self.bytes()) {
            // The old one goes first, so that the two never need room together.
            self.memory = None;
            if need > 0 {
                let memory = Memory::new(device, need).inspect_err(|_| self.needs.fill(0));
                self.memory = Some(memory.context("no room for the step's intermediates; try fewer tokens at once")?);
            }
        }
        Ok(self.memory.as_ref().map_or(0, |memory| memory.address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn the_arena_grows_and_is_given_back() {
        let (device, mut arena) = (nibble_emulator::open().unwrap(), Arena::default());
        let mut after = |program, need| arena.fit(&device, program, need).map(|_| arena.bytes());
        assert_eq!(after(0, 8 * MIB).unwrap(), 8 * MIB);
        assert_eq!(after(0, 256).unwrap(), 8 * MIB);
        assert_eq!(after(0, 80 * MIB).unwrap(), 80 * MIB);
        assert_eq!(after(0, 20 * MIB).unwrap(), 80 * MIB);
        assert_eq!(after(1, 256).unwrap(), 80 * MIB, "the other program still needs it");
        assert_eq!(after(0, MIB).unwrap(), MIB);
        assert!(after(0, 1 << 50).is_err());
        assert_eq!(after(1, 512).unwrap(), 512, "a need that failed is forgotten");
        arena.keep(80 * MIB);
        let addresses = [256, 80 * MIB, 256].map(|need| arena.fit(&device, 0, need).unwrap());
        assert_eq!((addresses, arena.bytes()), ([addresses[0]; 3], 80 * MIB));
    }
}
