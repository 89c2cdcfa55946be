// The result of a product of two operands: how it is cut into tiles, and what is done to a finished sum.
//
// Parameter: FACTORS. If set, the result is alpha * sum + beta * C, worked out in fp32.
#pragma once

#include "common/pack.cuh"

struct Corner {
  int batch, row, column;
};

template <class V>
struct Result {
  V* data;     // [batches, rows, columns]
  const V* c;  // or null
  i64 c_row_stride, c_column_stride;
  int rows, columns, tiles;
  float alpha, beta;

  // Tiles go down a band of rows before they go across, so that those in flight share both operands in L2.
  template <int kRows, int kColumns>
  DEVICE Corner corner(u32 tile) const {
    constexpr u32 kBand = 8;
    const u32 down = ceil_div<u32>(rows, kRows), across = ceil_div<u32>(columns, kColumns);
    const u32 in_batch = tile % (down * across), top = in_batch / (kBand * across) * kBand;
    const u32 in_band = in_batch - top * across, height = smaller(kBand, down - top);
    return {int(tile / (down * across)), int(top + in_band % height) * kRows, int(in_band / height) * kColumns};
  }

  DEVICE V* address(Corner at) const { return data + (i64(at.batch) * rows + at.row) * columns + at.column; }

  DEVICE V finish(float sum, int row, int column) const {
    if constexpr (FACTORS) {
      sum *= alpha;
      if (c) sum = fmaf(beta, to_float(c[row * c_row_stride + column * c_column_stride]), sum);
    }
    return from_float<V>(sum);
  }

  // Stores a warp's sums, as far as they exist: fragments of `mma`, 16 x 8 each, side by side.
  template <int kSums>
  DEVICE void store_sums(Corner at, const float (&sums)[kSums]) const {
    using Pair = Pack<V, 2>;
    const int lane = threadIdx.x % kWarp, column = at.column + lane % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = at.row + 8 * half + lane / 4;
      if (row >= rows) continue;
      V* to = address({at.batch, row, column});
      const bool aligned = reinterpret_cast<u64>(to) % sizeof(Pair) == 0;
#pragma unroll
      for (int i = 0; i < kSums / 4; ++i) {
        // Adding +0 turns -0 into +0, so the sign of a zero does not depend on how K was padded.
        const auto value = [&](int j) { return finish(sums[4 * i + 2 * half + j] + 0.f, row, column + 8 * i + j); };
        const int left = columns - column - 8 * i;
        if (aligned && left > 1) {
          *reinterpret_cast<Pair*>(to + 8 * i) = {value(0), value(1)};
        } else {
          if (left > 0) to[8 * i] = value(0);
          if (left > 1) to[8 * i + 1] = value(1);
        }
      }
    }
  }
};
