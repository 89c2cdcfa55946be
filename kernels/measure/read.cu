// Reads memory as fast as the device can, to give other speeds a yardstick.
//
// Each block reads `loads` consecutive vectors a thread, which must be a multiple of kInFlight. `data` holds zeros, so
// `sink` is never written: it only keeps the loads from being optimised away.
#include "common/kernel.cuh"

struct Params {
  const Vector* data;
  u32* sink;
  i64 loads;
};

constexpr int kThreads = 512;
constexpr int kInFlight = 4;

NIBBLE_KERNEL(kThreads, 3) {
  await_previous();
  const Vector* own = p.data + blockIdx.x * p.loads * kThreads + threadIdx.x;
  u32 seen = 0;
  for (i64 load = 0; load < p.loads; load += kInFlight) {
    Vector vectors[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) vectors[i] = own[(load + i) * kThreads];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (u32 word : vectors[i].word) seen |= word;
    }
  }
  if (seen) *p.sink = seen;
}
