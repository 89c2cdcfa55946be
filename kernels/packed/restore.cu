// Rotates the flash kernels' output back and drops its padding. Parameters: ELEMENT, HEAD.
#include "packed/rotation.cuh"

using namespace packed;

struct Params {
  const T* rotated;  // [heads of all tokens, P]
  T* y;              // [heads of all tokens, head size]
  i64 heads;
};

constexpr int kWarps = 4, kWarpHeads = 4;

NIBBLE_KERNEL(kWarps* kWarp, 1) {
  release_next();
  await_previous();
  const int lane = threadIdx.x % kWarp;
  const i64 first = (i64(blockIdx.x) * kWarps + threadIdx.x / kWarp) * kWarpHeads;
  const Rotation rotation(lane);
  Channels heads[kWarpHeads];
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i)
    heads[i] = Channels::load(p.rotated + smaller(first + i, p.heads - 1) * kPadded, kPadded, lane);
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    rotation.apply_transposed(heads[i]);
    if (first + i < p.heads) heads[i].store(p.y + (first + i) * kHead, kHead, 1 / kRootOfPadded, lane);
  }
}
