//! Gives every buffer of a plan its home: the caller's memory, or a place in the arena by lifetime.

use std::cmp::Reverse;
use std::iter::repeat;
use std::sync::Arc;

use anyhow::{Context, Result};
use nibble_ops::Buffer;

use crate::drafts::PlannedNode;

pub(crate) const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Home {
    /// No launch names the buffer, or it is empty.
    Nowhere,
    /// An index into the inputs followed by the outputs.
    Caller(usize),
    /// An offset.
    Arena(usize),
}

pub(crate) struct Layout {
    /// By value, then each node's scratch.
    homes: Vec<Home>,
    /// By node: where its scratch starts in `homes`.
    scratch: Vec<usize>,
    /// By argument: the launches that name it, in their order.
    pub uses: Vec<Vec<Use>>,
    pub arena_bytes: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Use {
    pub node: usize,
    /// Its place among all of the plan's templates.
    pub launch: usize,
    pub written: bool,
}

/// A buffer's size, and the first and last launch that name it.
#[derive(Clone, Copy, Debug)]
struct Lifetime {
    bytes: usize,
    first: usize,
    last: usize,
}

impl Layout {
    /// `arguments` are the buffers of the inputs, then of the outputs.
    pub fn new(values: usize, nodes: &[Arc<PlannedNode>], arguments: impl Iterator<Item = Buffer>) -> Result<Self> {
        let mut layout =
            Self { homes: vec![Home::Nowhere; values], scratch: Vec::new(), uses: Vec::new(), arena_bytes: 0 };
        for node in nodes {
            layout.scratch.push(layout.homes.len());
            layout.homes.extend(node.buffers.iter().map(|_| Home::Nowhere));
        }
        for (index, buffer) in arguments.enumerate() {
            let slot = layout.slot(buffer);
            layout.homes[slot] = Home::Caller(index);
            layout.uses.push(Vec::new());
        }
        let mut lifetimes = vec![Lifetime { bytes: 0, first: usize::MAX, last: 0 }; layout.homes.len()];
        for &(buffer, bytes) in nodes.iter().flat_map(|node| &node.buffers) {
            lifetimes[layout.slot(buffer)].bytes = size_class(bytes).context("an intermediate is too large")?;
        }
        let launches = nodes.iter().enumerate().flat_map(|(index, node)| repeat(index).zip(&node.templates));
        for (time, (node, template)) in launches.enumerate() {
            for buffer in template.buffers() {
                if let Home::Caller(index) = layout.home(buffer) {
                    layout.uses[index].push(Use { node, launch: time, written: template.written.contains(&buffer) });
                }
                let lifetime = &mut lifetimes[layout.slot(buffer)];
                (lifetime.first, lifetime.last) = (lifetime.first.min(time), time);
            }
        }
        let in_arena = |&(slot, lifetime): &(usize, Lifetime)| {
            layout.homes[slot] == Home::Nowhere && lifetime.bytes > 0 && lifetime.first <= lifetime.last
        };
        let (slots, lifetimes): (Vec<_>, Vec<_>) = lifetimes.into_iter().enumerate().filter(in_arena).unzip();
        for ((slot, offset), lifetime) in slots.into_iter().zip(pack(&lifetimes)).zip(&lifetimes) {
            layout.homes[slot] = Home::Arena(offset);
            layout.arena_bytes = layout.arena_bytes.max(offset + lifetime.bytes);
        }
        Ok(layout)
    }

    /// The home of a [`Buffer::Value`] or [`Buffer::Scratch`].
    pub fn home(&self, buffer: Buffer) -> Home {
        self.homes[self.slot(buffer)]
    }

    /// Whether this layout, made with `old`, serves as well with `new` in its place.
    pub fn survives(&self, old: &PlannedNode, new: &PlannedNode) -> bool {
        let same_room = |(old, new): (&(Buffer, usize), &(Buffer, usize))| {
            old.0 == new.0 && (size_class(old.1) == size_class(new.1) || matches!(self.home(old.0), Home::Caller(_)))
        };
        old.buffers.len() == new.buffers.len()
            && old.templates.len() == new.templates.len()
            && old.buffers.iter().zip(&new.buffers).all(same_room)
            && old.templates.iter().zip(&new.templates).all(|(old, new)| old.buffers().eq(new.buffers()))
    }

    fn slot(&self, buffer: Buffer) -> usize {
        match buffer {
            Buffer::Value(id) => id.0,
            Buffer::Scratch { node, index } => self.scratch[node] + index,
            _ => unreachable!("{buffer:?} has a fixed address"),
        }
    }
}

/// Rounds up by at most a sixteenth, so that a buffer that grows with every token seldom moves.
fn size_class(bytes: usize) -> Option<usize> {
    const LARGEST: usize = 1 << 48;
    (bytes <= LARGEST).then(|| bytes.next_multiple_of(ALIGNMENT.max(bytes.next_power_of_two() / 32)))
}

/// Places the largest first, each at the lowest offset that is free throughout its life.
fn pack(lifetimes: &[Lifetime]) -> Vec<usize> {
    /// Most buffers live for fewer launches than this, so those that they meet are looked up launch by launch.
    const SHORT: usize = 16;
    let mut order: Vec<usize> = (0..lifetimes.len()).collect();
    order.sort_unstable_by_key(|&index| (Reverse(lifetimes[index].bytes), index));
    // For each launch, a linked list of the short buffers that have been placed and are alive then.
    let mut heads = vec![None; lifetimes.iter().map(|lifetime| lifetime.last + 1).max().unwrap_or(0)];
    let mut links: Vec<(usize, Option<u32>)> = Vec::with_capacity(4 * lifetimes.len());
    let (mut offsets, mut long, mut met) = (vec![0; lifetimes.len()], Vec::new(), Vec::<usize>::new());
    for (placed, &index) in order.iter().enumerate() {
        let own = lifetimes[index];
        let meets = |other: &&usize| lifetimes[**other].first <= own.last && own.first <= lifetimes[**other].last;
        met.clear();
        if own.last - own.first < SHORT {
            met.extend(long.iter().filter(meets));
            for head in &mut heads[own.first..=own.last] {
                let mut link = head.replace(links.len() as u32);
                links.push((index, link));
                while let Some((other, next)) = link.map(|link| links[link as usize]) {
                    met.push(other);
                    link = next;
                }
            }
        } else {
            met.extend(order[..placed].iter().filter(meets));
            long.push(index);
        }
        met.sort_unstable_by_key(|&other| offsets[other]);
        let mut offset = 0;
        for &other in &met {
            if offset + own.bytes <= offsets[other] {
                break;
            }
            offset = offset.max(offsets[other] + lifetimes[other].bytes);
        }
        offsets[index] = offset;
    }
    offsets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_alternates_between_two_places() {
        let chain: Vec<_> = (0..6).map(|time| Lifetime { bytes: 512, first: time, last: time + 1 }).collect();
        assert_eq!(pack(&chain), [0, 512, 0, 512, 0, 512]);
    }

    #[test]
    fn buffers_alive_together_never_share_memory() {
        let mut state = 1u64;
        let mut random = |below: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) as usize % below
        };
        let lifetime = |_| {
            let first = random(100);
            Lifetime { bytes: size_class(1 + random(50_000)).unwrap(), first, last: first + random(24) }
        };
        let lifetimes: Vec<_> = (0..300).map(lifetime).collect();
        let placed: Vec<_> = pack(&lifetimes).into_iter().zip(lifetimes).collect();
        for (index, (at, a)) in placed.iter().enumerate() {
            assert_eq!(at % ALIGNMENT, 0);
            for (other, b) in &placed[..index] {
                assert!(a.last < b.first || b.last < a.first || at + a.bytes <= *other || other + b.bytes <= *at);
            }
        }
    }

    #[test]
    fn size_classes_are_few_and_tight() {
        let mut classes: Vec<_> = (1..100_000).map(|length| (length * 8, size_class(length * 8).unwrap())).collect();
        assert!(classes.iter().all(|&(bytes, class)| class >= bytes && class - bytes < ALIGNMENT.max(bytes / 16)));
        classes.dedup_by_key(|pair| pair.1);
        assert!(classes.len() < 150);
        assert_eq!(size_class(usize::MAX), None);
    }
}
