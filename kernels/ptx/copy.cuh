// Asynchronous copies from global to shared memory, 16 bytes a thread. Both addresses are aligned to 16.
#pragma once

#include "common/kernel.cuh"

// A cache policy for data that is read once: it leaves L2 first, so activations stay.
DEVICE u64 streaming_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Writes zeros and reads nothing unless `valid`. There is no form with a cache policy: CUDA 13.0's assembler can turn
// that into an illegal instruction on sm_90.
DEVICE void copy_async(void* to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}

// Does nothing unless `wanted`. An `if` would draw the work on each address under its own predicate.
DEVICE void copy_async_if(bool wanted, void* to, const void* from) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(shared_address(to)),
      "l"(from), "r"(int(wanted))
      : "memory");
}

// Closes a group of this thread's copies, perhaps an empty one.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the newest kPending of this thread's groups are unfinished.
template <int kPending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Asks for the line at `address` to be brought into L2.
DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
