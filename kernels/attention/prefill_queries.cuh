// The norm and rotation of queries that lie in tensor-core fragments, with the bits of head.cuh.
//
// Parameters: those of variant.cuh for the head. The rotation takes all channels, in halves.
//
// Lane 4 g + t holds words t, t + 4, ... of queries g and g + 8. So it has whole quads of head.cuh: those of its lanes
// t, t + 4, ...
#pragma once

#include "attention/variant.cuh"

static_assert(ROTARY == kHead && !INTERLEAVED);

// Prepares query g + 8 q. `row` counts tokens through the batch, and `cache_row` is where this one goes.
DEVICE void prepare_query(u32 (&fragments)[kHead / 16][4], int q, const HeadConstants<T>& constants, i64 row,
                          int cache_row, int t) {
  using Head = Variant::Head;
  constexpr int kQuads = kHead / 16;
  const auto word = [&](int quad, int which) -> u32& {
    const int index = quad + which * kQuads;
    return fragments[index / 2][index % 2 * 2 + q];
  };
  const auto pair_of = [&](const T* table, i64 index) { return reinterpret_cast<const u32*>(table)[4 * index + t]; };
  const i64 position = constants.positions ? constants.positions[row] : cache_row;
  u32 cos[kQuads], sin[kQuads];
#pragma unroll
  for (int i = 0; i < kQuads; ++i)
    cos[i] = pair_of(constants.cos, position * kQuads + i), sin[i] = pair_of(constants.sin, position * kQuads + i);

  if constexpr (QK_NORM) {
    float sums[kQuads];
#pragma unroll
    for (int i = 0; i < kQuads; ++i) sums[i] = Head::add_squares(Head::add_squares(0, word(i, 0)), word(i, 1));
    // The order of `warp_sum`.
#pragma unroll
    for (int distance = kQuads / 2; distance; distance /= 2)
#pragma unroll
      for (int i = 0; i < distance; ++i) sums[i] += sums[i + distance];
    sums[0] += shuffle_xor(sums[0], 2), sums[0] += shuffle_xor(sums[0], 1);
    const float factor = Head::factor_for(sums[0], constants.epsilon);
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i)
      Head::scale(word(i % kQuads, i / kQuads), factor, pair_of(constants.q_gain, i));
  }
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    u32 quad[2] = {word(i, 0), word(i, 1)};
    Head::rotate(quad, cos[i], sin[i]);
    word(i, 0) = quad[0], word(i, 1) = quad[1];
  }
}
