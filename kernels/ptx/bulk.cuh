// Bulk copies and the barriers on which they complete; sm_90 and up. Addresses and sizes are multiples of 16.
#pragma once

#include "common/kernel.cuh"

// Lives in shared memory. A phase ends when all arrivals are in and all expected bytes have landed.
struct alignas(8) Barrier {
  u64 state;
};

#if NIBBLE_ARCH >= 90

// True in one lane of the warp, all of whose lanes must ask. The compiler knows that it is one, unlike for `lane == 0`.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
  return elected;
}

DEVICE void barrier_init(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

// Orders this thread's ordinary accesses to shared memory before later ones by the copy engine or `wgmma`.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void barrier_arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DEVICE void barrier_arrive_times(Barrier* barrier, u32 times) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(times) : "memory");
}

DEVICE void barrier_arrive_expecting(Barrier* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase with this parity. The first phase has parity 0, and a wait for 1 passes during it.
DEVICE void barrier_await(Barrier* barrier, u32 parity) {
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
          shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// Sleeps until `nanoseconds()` has reached `deadline`, or the barrier's first phase has ended.
DEVICE void sleep_unless(Barrier* interrupt, u32 deadline) {
  for (int left; (left = deadline - nanoseconds()) > 0;) {
    u32 ended;
    asm volatile(
        "{.reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0, %2; selp.u32 %0, 1, 0, done;}"
        : "=r"(ended)
        : "r"(shared_address(interrupt)), "r"(left)
        : "memory");
    if (ended) break;
  }
  sync_warp();
}

// Sleeps for about a tenth of a microsecond.
DEVICE void pause() { asm volatile("nanosleep.u32 64;"); }

DEVICE u64 lasting_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// Asks for these bytes to be brought into L2.
DEVICE void prefetch_bulk(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// `to` is in this block's shared memory. For sm_120 the form that names the cluster compiles to a call into the driver,
// which reserves a stack for every thread of the GPU. Compilers that know only up to sm_90 lack the other form.
DEVICE void copy_bulk(void* to, const void* from, u32 bytes, Barrier* barrier, u64 policy) {
#if __CUDA_ARCH__ > 900
#define NIBBLE_SPACE "shared::cta"
#else
#define NIBBLE_SPACE "shared::cluster"
#endif
  asm volatile("cp.async.bulk." NIBBLE_SPACE
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
               : "memory");
#undef NIBBLE_SPACE
}

#endif
