//! The C functions with which a client feeds step n + 1 and reads step n - 1 while the device runs step n.
//!
//! ONNX Runtime's own copies wait for all queued work. `docs/options.md` describes these.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use nibble_device::{Address, Device, Download};

use crate::api::{catch, slice};
use crate::devices::Offer;
use crate::factory::LAST_ERROR;
use crate::lock;
use crate::replay::keeper;

/// Each copy holds pinned memory while it is under way.
const MOST_BYTES: usize = 256 << 20;
const MOST_DOWNLOADS: usize = 256;

struct Downloads {
    last_ticket: u64,
    /// With their sizes, by device and ticket.
    waiting: BTreeMap<(c_int, u64), (usize, Download)>,
}

static DOWNLOADS: Mutex<Downloads> = Mutex::new(Downloads { last_ticket: 0, waiting: BTreeMap::new() });

/// Returns 0, or 1 with the reason left for `nibble_last_error`.
fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    catch(body).inspect_err(|error| *lock(&LAST_ERROR) = format!("{error:#}")).is_err().into()
}

fn on_device(ordinal: c_int, body: impl FnOnce(&dyn Device) -> Result<()>) -> c_int {
    status(|| body(&**Offer::find(ordinal)?.open()?))
}

fn check_size(bytes: usize) -> Result<()> {
    ensure!((1..=MOST_BYTES).contains(&bytes), "a queued copy has {bytes} bytes, but must have 1 to {MOST_BYTES}");
    Ok(())
}

/// # Safety
/// `from` is null or has `bytes` bytes, and `to` is device memory with room for them.
#[unsafe(no_mangle)]
unsafe extern "C" fn nibble_queue_upload(ordinal: c_int, to: Address, from: *const u8, bytes: usize) -> c_int {
    on_device(ordinal, |device| {
        check_size(bytes)?;
        ensure!(!from.is_null(), "the source of an upload is null");
        // SAFETY: by this function's conditions.
        device.queue_upload(to, unsafe { slice(from, bytes) })
    })
}

/// # Safety
/// The tensors of the run that was kept under `id` are alive.
#[unsafe(no_mangle)]
unsafe extern "C" fn nibble_queue_repeat(session: u64, id: c_int) -> c_int {
    status(|| keeper(session)?.replay(id))
}

#[unsafe(no_mangle)]
extern "C" fn nibble_queue_download(ordinal: c_int, from: Address, bytes: usize, ticket: Option<&mut u64>) -> c_int {
    on_device(ordinal, |device| {
        check_size(bytes)?;
        let (ticket, mut downloads) = (ticket.context("the place for the ticket is null")?, lock(&DOWNLOADS));
        ensure!(downloads.waiting.len() < MOST_DOWNLOADS, "{MOST_DOWNLOADS} downloads have not been awaited");
        let download = device.queue_download(from, bytes)?;
        downloads.last_ticket += 1;
        *ticket = downloads.last_ticket;
        downloads.waiting.insert((ordinal, *ticket), (bytes, download));
        Ok(())
    })
}

/// # Safety
/// `to` is null or has room for `bytes` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn nibble_await_download(ordinal: c_int, ticket: u64, to: *mut u8, bytes: usize) -> c_int {
    on_device(ordinal, |_| {
        ensure!(!to.is_null(), "the target of a download is null");
        let mut downloads = lock(&DOWNLOADS);
        let found = downloads.waiting.get(&(ordinal, ticket));
        let &(size, _) = found.with_context(|| format!("no download of device {ordinal} has the ticket {ticket}"))?;
        ensure!(size == bytes, "the download has {size} bytes, not {bytes}");
        let (_, download) = downloads.waiting.remove(&(ordinal, ticket)).expect("it has been found");
        drop(downloads);
        // SAFETY: by this function's condition.
        download(unsafe { std::slice::from_raw_parts_mut(to, bytes) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nibble_free_memory(ordinal: c_int, bytes: Option<&mut usize>) -> c_int {
    on_device(ordinal, |device| {
        *bytes.context("the place for the result is null")? = device.free_bytes()?;
        Ok(())
    })
}
