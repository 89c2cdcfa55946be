// out = alpha * A * B + beta * C for operands of any size and stride, with batches. 16-bit T runs on tensor cores.
//
// Each output has one fp32 accumulator, which takes k in ascending order, so its bits depend on neither M, N nor the
// batch. A block computes 64 x 64 outputs, a warp 32 x 32. A_K_INNER and B_K_INNER say along which axis an operand's
// tile is staged: the contiguous one, if there is one.
#include "common/axes.cuh"
#include "dense/tile.cuh"

struct Params {
  T* out;
  Operand a, b;
  i64 k;
  const T* c;  // or null
  i64 c_row_stride, c_column_stride;
  Axes<2> batches;
  float alpha, beta;
};

struct Stage {
  Tile<A_K_INNER> a;
  Tile<B_K_INNER> b;
};

// A warp's outputs, as 2 x 4 of the fragments that `mma` accumulates.
using Sums = float[2][4][4];

DEVICE int row_in_warp(int down, int element) { return down * 16 + element / 2 * 8 + threadIdx.x % kWarp / 4; }
DEVICE int column_in_warp(int across, int element) { return across * 8 + threadIdx.x % 4 * 2 + element % 2; }

template <class V>
DEVICE void accumulate(Sums& sums, const Stage& stage, int row, int column, int depth) {
  if constexpr (kSame<V, f32>) {
    for (int k = 0; k < depth; ++k) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int down = i / 16, across = i / 4 % 4, element = i % 4;
        float& sum = sums[down][across][element];
        sum = fmaf(to_float(stage.a.at(row + row_in_warp(down, element), k)),
                   to_float(stage.b.at(column + column_in_warp(across, element), k)), sum);
      }
    }
  } else {
    for (int k = 0; k < depth; k += 16) {
      u32 a[2][4], b[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        stage.a.load_fragment(a[i], row + 16 * i, k);
        stage.b.load_fragment(b[i], column + 16 * i, k);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int down = i / 4, across = i % 4;
        mma<V>(sums[down][across], a[down], b[across / 2][across % 2], b[across / 2][across % 2 + 2]);
      }
    }
  }
}

NIBBLE_KERNEL(kThreads, 2) {
  release_next();
  await_previous();
  const i64 m = p.a.size, n = p.b.size;
  const u32 tiles_down = ceil_div<i64>(m, kTile), tiles_across = ceil_div<i64>(n, kTile);
  const i64 first_row = i64(blockIdx.x % tiles_down) * kTile;
  const i64 first_column = i64(blockIdx.x / tiles_down % tiles_across) * kTile;
  const i64 batch = blockIdx.x / tiles_down / tiles_across;
  const int row = threadIdx.x / kWarp / 2 * 32, column = threadIdx.x / kWarp % 2 * 32;
  const bool has_outputs = first_row + row < m && first_column + column < n;

  i64 offsets[2];
  p.batches.locate(batch, offsets);
  Operand a = p.a, b = p.b;
  a.data += offsets[0];
  b.data += offsets[1];
  Stage* stages = reinterpret_cast<Stage*>(shared_memory());
  const auto fetch = [&](i64 k) {
    if (k < p.k) {
      stages[k / kTile % kStages].a.fetch(a, first_row, k, p.k);
      stages[k / kTile % kStages].b.fetch(b, first_column, k, p.k);
    }
    commit_copies();
  };

  Sums sums = {};
  fetch(0);
  for (i64 k = 0; k < p.k; k += kTile) {
    await_copies<0>();
    sync_block();
    fetch(k + kTile);
    if (has_outputs) accumulate<T>(sums, stages[k / kTile % kStages], row, column, int(smaller<i64>(kTile, p.k - k)));
  }

#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int down = i / 16, across = i / 4 % 4, element = i % 4;
    const i64 y = first_row + row + row_in_warp(down, element);
    const i64 x = first_column + column + column_in_warp(across, element);
    if (y >= m || x >= n) continue;
    float value = p.alpha * sums[down][across][element];
    if (p.c) value = fmaf(p.beta, to_float(p.c[y * p.c_row_stride + x * p.c_column_stride]), value);
    p.out[(batch * m + y) * n + x] = from_float<T>(value);
  }
}
