// The arithmetic of an RMS norm, shared by every kernel that applies one so that they give the same bits.
//
// Order: the row is cut into the finest slices (common/slices.cuh), one for each warp. Lane l sums the squares of
// chunks l, l + 32, ... of 8 elements in ascending order; `warp_sum` adds the lanes; slices are added in ascending
// order.
#pragma once

#include "common/pairs.cuh"
#include "common/slices.cuh"

constexpr int kChunk = 8;

struct Chunk {
  float at[kChunk];

  template <class T>
  DEVICE static Chunk of(Vector vector) {
    Chunk chunk;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      chunk.at[2 * w] = low_of<T>(vector.word[w]);
      chunk.at[2 * w + 1] = high_of<T>(vector.word[w]);
    }
    return chunk;
  }

  template <class T>
  DEVICE Vector packed() const {
    Vector vector;
#pragma unroll
    for (int w = 0; w < 4; ++w) vector.word[w] = pack_pair<T>(at[2 * w], at[2 * w + 1]);
    return vector;
  }

  DEVICE float add_squares(float sum) const {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum = fmaf(at[i], at[i], sum);
    return sum;
  }

  DEVICE Chunk normalized(float factor, const Chunk& gain) const {
    Chunk result;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) result.at[i] = at[i] * factor * gain.at[i];
    return result;
  }
};

// The sums of squares of one row's slices; zero where the row has no such slice.
struct alignas(16) Squares {
  float of_slice[kMostSlices];

  DEVICE float factor(float inverse_width, float epsilon) const {
    float sum = 0;
#pragma unroll
    for (int slice = 0; slice < kMostSlices; ++slice) sum += of_slice[slice];
    return fast_rsqrt(fmaf(sum, inverse_width, epsilon));
  }
};
