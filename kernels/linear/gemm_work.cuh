// What the two tiled matmuls share: their pieces of work, their order of summation, and their way out.
//
// Parameters: TOKENS and WARPS * WARP_TILES * 16 rows make the block's output tile; STAGES; COMBINE;
// CLUSTER, the neighbouring blocks that take the same tokens and slices of neighbouring rows.
//
// K is cut into `slices`. Each is summed from zero in ascending steps, and they are added in ascending order, so the
// bits depend on K and `slices` alone.
#pragma once

#include "linear/epilogue.cuh"

constexpr int kTokens = TOKENS, kWarps = WARPS, kWarpTiles = WARP_TILES, kBlockTiles = kWarps * kWarpTiles;
constexpr int kStages = STAGES, kCluster = CLUSTER;

enum Combine {
  kOneSlice,
  kHere,   // in a second set of accumulators
  kLater,  // by reduce.cu, from `partials`; `splits` blocks share the slices of a tile
};
constexpr Combine kCombine = COMBINE;

// One warp's sums: [tile][4 * token group + c], with c as in ptx/mma.cuh.
using Sums = float[kWarpTiles][kTokens / 2];

struct Piece {
  int first_tile, first_token, end_token;
  Range slices;
};

struct Work {
  const u8* weights;
  Float2* partials;  // [slice][token][pair of packed rows]
  Output out;
  int units, tiles, slices, splits;
  int piece_tokens, token_blocks;  // tokens are dealt evenly, at most kTokens to a piece

  DEVICE int row_blocks() const { return ceil_div(tiles, kCluster * kBlockTiles); }
  DEVICE int pieces() const { return token_blocks * row_blocks() * splits * kCluster; }
  DEVICE Range units_of(Range run) const {
    return {share(units, slices, run.begin).begin, share(units, slices, run.end).begin};
  }
  DEVICE const u8* unit_at(int tile, int unit) const { return weights + (i64(tile) * units + unit) * kUnitBytes; }

  // Pieces that run together share a band of tokens and a run of rows, so both stay in L2.
  DEVICE Piece piece(int index) const {
    constexpr int kBand = 1024 / kTokens;
    const int rank = index % kCluster, split = index / kCluster % splits, tile = index / kCluster / splits;
    const int band = tile / (kBand * row_blocks()), within = tile % (kBand * row_blocks());
    const int band_size = smaller(kBand, token_blocks - band * kBand);
    const int token = (band * kBand + within % band_size) * piece_tokens;
    return {(within / band_size * kCluster + rank) * kBlockTiles, token, smaller(token + piece_tokens, out.tokens),
            share(slices, splits, split)};
  }

  // Takes the sums of one slice.
  DEVICE void end_slice(const Piece& piece, int slice, const Sums& sums, Sums& totals, int warp, int lane) const {
    if constexpr (kCombine == kHere) {
#pragma unroll
      for (int r = 0; r < kWarpTiles; ++r)
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) totals[r][i] = (slice ? totals[r][i] : 0.f) + sums[r][i];
      if (slice + 1 == slices) write(piece, totals, warp, lane);
    } else if constexpr (kCombine == kLater) {
      park(piece, slice, sums, warp, lane);
    } else {
      write(piece, sums, warp, lane);
    }
  }

 private:
  // A lane's i-th token, counted from its first, and its sums for that token.
  DEVICE static constexpr int token_at(int i) { return i / 2 * 8 + i % 2; }
  DEVICE static Float2 sums_of(const Sums& sums, int r, int i) {
    return {sums[r][i / 2 * 4 + i % 2], sums[r][i / 2 * 4 + i % 2 + 2]};
  }
  DEVICE static int pair_of(const Piece& piece, int warp, int lane, int r) {
    return (piece.first_tile + warp * kWarpTiles + r) * 8 + lane / 4;
  }

  DEVICE void park(const Piece& piece, int slice, const Sums& sums, int warp, int lane) const {
    const int token = piece.first_token + lane % 4 * 2, left = piece.end_token - token, stride = opaque(tiles * 8);
#pragma unroll
    for (int r = 0; r < kWarpTiles; ++r) {
      const int pair = pair_of(piece, warp, lane, r);
      if (pair >= stride) continue;
      Float2* to = partials + (i64(slice) * out.tokens + token) * stride + pair;
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i)
        if (token_at(i) < left) to[i64(token_at(i)) * stride] = sums_of(sums, r, i);
    }
  }

  DEVICE void write(const Piece& piece, const Sums& sums, int warp, int lane) const {
    constexpr int kAtOnce = kTokens <= 128 ? kTokens / 4 : kTokens / 16;  // residuals in flight together
    const Output mine = out.of_tokens({piece.first_token + lane % 4 * 2, piece.end_token});
#pragma unroll
    for (int r = 0; r < kWarpTiles; ++r) {
      const int pair = pair_of(piece, warp, lane, r);
      if (pair >= mine.pairs()) continue;
      const u32 bias = mine.bias_of(pair);
#pragma unroll
      for (int first = 0; first < kTokens / 4; first += kAtOnce) {
        u32 residuals[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          residuals[i] = token_at(first + i) < mine.tokens ? mine.residual_of(token_at(first + i), pair) : 0;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const u32 value = mine.finish(sums_of(sums, r, first + i), {bias, residuals[i]});
          if (token_at(first + i) < mine.tokens) mine.store(token_at(first + i), pair, value);
        }
      }
    }
  }
};
