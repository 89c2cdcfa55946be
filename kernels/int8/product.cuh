// What the two matmuls in 8 bits share: how exact sums become outputs.
//
// Parameters: those of linear/gemm_work.cuh, with one slice. A piece's tokens are a multiple of 16.
//
// Each unit is summed exactly, multiplied by the token's scale, and added in fp32 in ascending order. The row's scale
// comes last. So a token's bits depend on its own row alone, and are the same in both kernels.
#pragma once

#include "int8/weights.cuh"
#include "linear/gemm_work.cuh"

static_assert(kCombine == kOneSlice);

struct Scales {
  // [units, padded_tokens]. Each 16 tokens are in the order of a lane's sums, which is that of the inputs
  // (weights.cuh).
  const float* tokens;
  const RowScales* rows;
  int padded_tokens;

  DEVICE const float* of_tokens(int unit, int first) const { return tokens + i64(unit) * padded_tokens + first; }

  // The lane's in the warp's tile r.
  DEVICE const RowScales& of_rows(const Work& work, const Piece& piece, int r, int warp, int lane) const {
    return rows[smaller(piece.first_tile + warp * kWarpTiles + r, work.tiles - 1) * 8 + lane / 4];
  }

  DEVICE void finish(const Work& work, const Piece& piece, Sums& sums, int warp, int lane) const {
#pragma unroll
    for (int r = 0; r < kWarpTiles; ++r) {
      const Float2 own = of_rows(work, piece, r, warp, lane).scales;
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) sums[r][i] *= i / 2 % 2 ? own.y : own.x;
    }
    work.end_slice(piece, 0, sums, sums, warp, lane);
  }
};

// Adds a unit's exact sums for some tokens, times their scales. Both are [4 * group of 8 tokens + c], with c as in
// ptx/mma.cuh. `scales` points at the lane's four of the first 16 tokens.
template <int kCount>
DEVICE void add_scaled(float* sums, const int (&exact)[kCount], const Float4* scales) {
#pragma unroll
  for (int first = 0; first < kCount; first += 8) {
    const Float4 own = scales[first / 2];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sums[first + i] = fmaf(float(exact[first + i]), own.at[i / 4 * 2 + i % 2], sums[first + i]);
  }
}
