// Host twin of ptx/copy.cuh. A copy's destination holds poison until its thread awaits it.
#pragma once

#include "common/kernel.cuh"

DEVICE u64 streaming_policy() { return 0; }

DEVICE void copy_async(void* to, const void* from, bool valid = true) {
  host::runtime().copy_async(host::thread(), to, from, valid);
}

DEVICE void copy_async_if(bool wanted, void* to, const void* from) {
  if (wanted) copy_async(to, from);
}

DEVICE void commit_copies() { host::runtime().commit_copies(host::thread()); }

template <int kPending>
DEVICE void await_copies() {
  host::runtime().await_copies(host::thread(), kPending);
}

DEVICE void prefetch_line(const void*) {}
