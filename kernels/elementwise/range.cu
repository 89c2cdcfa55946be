// out[i] = start + i * step, as T. A thread writes one element.
#include "common/kernel.cuh"

using T = ELEMENT;

struct Params {
  T* out;
  i64 count, start, step;
};

constexpr int kThreads = 256;

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (index < p.count) p.out[index] = T(u64(p.start) + u64(index) * u64(p.step));
}
