// Host twin of ptx/bulk.cuh. A copy's destination holds poison until a thread awaits its barrier.
#pragma once

#include "common/kernel.cuh"

struct alignas(8) Barrier {
  u64 state;
};

#if NIBBLE_ARCH >= 90

DEVICE bool elect_one() { return threadIdx.x % 32 == 0; }

DEVICE void barrier_init(Barrier* barrier, int arrivals) {
  host::runtime().barrier_init(host::thread(), barrier, arrivals);
}

DEVICE void fence_async() {}

DEVICE void barrier_arrive_expecting(Barrier* barrier, u32 bytes) {
  host::runtime().barrier_arrive(host::thread(), barrier, bytes);
}
DEVICE void barrier_arrive(Barrier* barrier) { barrier_arrive_expecting(barrier, 0); }
DEVICE void barrier_arrive_times(Barrier* barrier, u32 times) {
  while (times--) barrier_arrive(barrier);
}

DEVICE void barrier_await(Barrier* barrier, u32 parity, u32 line = __builtin_LINE()) {
  host::runtime().barrier_await(host::thread(), barrier, parity, line);
}

DEVICE void sleep_unless(Barrier*, u32) {}

DEVICE void pause() {}

DEVICE u64 lasting_policy() { return 0; }

DEVICE void prefetch_bulk(const void*, u32) {}

DEVICE void copy_bulk(void* to, const void* from, u32 bytes, Barrier* barrier, u64) {
  host::runtime().copy_bulk(host::thread(), to, from, bytes, barrier);
}

#endif
