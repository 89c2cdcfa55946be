// Fills a present cache that does not share the past's memory: the past's rows, then zeros.
// blockIdx.x is one head of one sequence. Sizes are in vectors of 16 bytes.
#include "common/kernel.cuh"

struct Params {
  const Vector* past;
  Vector* present;
  i64 past_size, present_size;  // of one head
};

constexpr int kThreads = 256;

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  const Vector* past = p.past + blockIdx.x * p.past_size;
  Vector* present = p.present + blockIdx.x * p.present_size;
#pragma unroll 4
  for (i64 i = blockIdx.y * kThreads + threadIdx.x; i < p.present_size; i += gridDim.y * kThreads)
    present[i] = i < p.past_size ? past[i] : Vector{};
}
