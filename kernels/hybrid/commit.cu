// Hands a new state to the caller, or the old one if a fault has been raised since the new one was computed.
#include "common/chunk.cuh"
#include "common/fault.cuh"

using T = ELEMENT;

constexpr int kThreads = 256;

struct Params {
  T* present;
  const T* updated;
  const T* past;
  const Fault* fault;
  i64 count;
};

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  const i64 first = (i64(blockIdx.x) * kThreads + threadIdx.x) * kChunk;
  if (first >= p.count) return;
  const int count = smaller<i64>(kChunk, p.count - first);
  store_chunk(p.present + first, 1, count, load_chunk((p.fault->raised ? p.past : p.updated) + first, 1, count));
}
