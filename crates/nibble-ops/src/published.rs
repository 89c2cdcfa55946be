//! The constants that loaded models hold on a device, which later sessions can share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anyhow::Result;
use nibble_device::{Address, Memory};

static PUBLISHED: Mutex<Vec<Weak<Memory>>> = Mutex::new(Vec::new());

/// Contents are compared in pieces. The first is small, since most that differ do so at once.
const FIRST_PIECE: usize = 256;
const PIECE: usize = 16 << 20;

/// Lets [`find_equal`] find these. Nothing may write to them from now on.
pub(crate) fn publish(allocations: &[Arc<Memory>]) {
    let mut published = published();
    published.retain(|other| other.strong_count() > 0);
    published.extend(allocations.iter().map(Arc::downgrade));
}

/// A published allocation on the same device that has the same bytes. Waits for the device.
pub(crate) fn find_equal(own: &Memory) -> Result<Option<Arc<Memory>>> {
    let all: Vec<_> = published().iter().filter_map(Weak::upgrade).collect();
    for other in all.into_iter().filter(|other| other.bytes == own.bytes) {
        if Arc::ptr_eq(other.device(), own.device()) && have_equal_contents(own, &other)? {
            return Ok(Some(other));
        }
    }
    Ok(None)
}

fn have_equal_contents(a: &Memory, b: &Memory) -> Result<bool> {
    let (mut of_a, mut of_b, mut start) = (Vec::new(), Vec::new(), 0);
    while start < a.bytes && of_a == of_b {
        let bytes = if start == 0 { FIRST_PIECE } else { PIECE }.min(a.bytes - start);
        for (piece, from) in [(&mut of_a, a), (&mut of_b, b)] {
            piece.resize(bytes, 0);
            from.device().download(piece, from.address + start as Address)?;
        }
        start += bytes;
    }
    Ok(of_a == of_b)
}

fn published() -> MutexGuard<'static, Vec<Weak<Memory>>> {
    PUBLISHED.lock().unwrap_or_else(PoisonError::into_inner)
}
