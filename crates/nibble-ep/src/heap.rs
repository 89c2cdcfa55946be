//! The plugin's own memory on the host. The process keeps its `malloc`.

use std::ffi::c_long;

/// A new plan makes and frees thousands of small objects while the step waits, and glibc's allocator would take half
/// of that time.
#[global_allocator]
static HEAP: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Keeps freed memory until [`give_back`], except for blocks of 32 MiB or more. By default it goes back every few
/// seconds, and the next plans wait for their pages: in a virtual machine up to 5 ms for one.
pub fn keep_freed_memory() {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, c_long::from(i32::MAX));
}

pub fn give_back() {
    mimalloc::collect(true);
}
