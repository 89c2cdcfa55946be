// As restore.cu, for the two passes of format version 2: the one over distant keys, and the one over recent keys. Each
// has a softmax of its own, without a sink, and has reported that softmax's maximum and total.
//
// Parameters: ELEMENT, HEAD. A warp takes one head of one token.
#include "attention/softmax.cuh"
#include "packed/rotation.cuh"

using namespace packed;

struct Params {
  Scoring<Variant> scoring;
  const T* rotated[2];       // [heads of all tokens, P]
  const Float2* reports[2];  // [heads of all tokens]
  T* y;                      // [heads of all tokens, head size]
  i64 all_heads;
  int heads;
};

constexpr int kWarps = 8;

NIBBLE_KERNEL(kWarps* kWarp, 1) {
  release_next();
  await_previous();
  const int lane = threadIdx.x % kWarp;
  const i64 index = i64(blockIdx.x) * kWarps + threadIdx.x / kWarp;
  if (index >= p.all_heads) return;
  Channels x = Channels::load(p.rotated[0] + index * kPadded, kPadded, lane);
  const Channels recent = Channels::load(p.rotated[1] + index * kPadded, kPadded, lane);
  const Float2 first = p.reports[0][index], second = p.reports[1][index];
  float maximum = first.x;
  const Merge merge(maximum, second.x);
  const float normalizer = p.scoring.normalizer(maximum, merge(first.y, second.y), u32(index) % p.heads);
  const float shares[2] = {first.y * merge.earlier * normalizer, second.y * merge.later * normalizer};
#pragma unroll
  for (int i = 0; i < kLaneChannels; ++i) x.at[i] = fmaf(recent.at[i], shares[1], x.at[i] * shares[0]);
  Rotation(lane).apply_transposed(x);
  x.store(p.y + index * kHead, kHead, 1 / kRootOfPadded, lane);
}
