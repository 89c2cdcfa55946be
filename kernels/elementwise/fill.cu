// Writes up to CAPACITY integers that the host knows, as T. One block of CAPACITY threads.
#include "common/kernel.cuh"

using T = ELEMENT;

struct Params {
  T* out;
  int count;
  i64 elements[CAPACITY];
};

NIBBLE_KERNEL(CAPACITY, 1) {
  release_next();
  await_previous();
  if (int(threadIdx.x) < p.count) p.out[threadIdx.x] = T(p.elements[threadIdx.x]);
}
