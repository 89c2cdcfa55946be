// Marks all of the exchange (exchange.cuh) as unwritten.
#include "common/kernel.cuh"

struct Params {
  Vector* exchange;
  int vectors;
};

constexpr int kThreads = 512;

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  for (int at = blockIdx.x * kThreads + threadIdx.x; at < p.vectors; at += gridDim.x * kThreads)
    p.exchange[at] = {~0u, ~0u, ~0u, ~0u};
}
