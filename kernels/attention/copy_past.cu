// Fills a present cache that does not share the past's memory: the past's rows, then zeros.
// Parameter: UNIT, a type that divides a row, in which sizes are counted. blockIdx.x is one head of one sequence.
#include "common/kernel.cuh"

using Unit = UNIT;

struct Params {
  const Unit* past;
  Unit* present;
  i64 past_size, present_size;  // of one head
};

constexpr int kThreads = 256, kAtOnce = sizeof(Unit) < 16 ? 16 : 4;

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  const Unit* past = p.past + blockIdx.x * p.past_size;
  Unit* present = p.present + blockIdx.x * p.present_size;
  const int stride = gridDim.y * kThreads;
  for (i64 first = blockIdx.y * kThreads + threadIdx.x; first < p.present_size; first += kAtOnce * stride) {
    Unit held[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) held[i] = first + i * stride < p.past_size ? past[first + i * stride] : Unit{};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (first + i * stride < p.present_size) present[first + i * stride] = held[i];
  }
}
