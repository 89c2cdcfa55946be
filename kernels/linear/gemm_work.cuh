// What the two tiled matmuls share: their pieces of work, their order of summation, and their way out.
//
// Parameters: GATE, RESIDUAL and ODD_WIDTH (epilogue.cuh); TOKENS and WARPS * WARP_TILES * 16 rows make the block's
// output tile; STAGES; COMBINE; CLUSTER, the neighbouring blocks that work in step: CLUSTER_ACROSS ranges of rows, by
// the rest in ranges of tokens.
//
// K is cut into `slices`. Each is summed from zero in ascending steps, and they are added in ascending order, so the
// bits depend on K and `slices` alone.
#pragma once

#include "linear/epilogue.cuh"

using Output = Epilogue<GATE, RESIDUAL, ODD_WIDTH>;

constexpr int kTokens = TOKENS, kWarps = WARPS, kWarpTiles = WARP_TILES, kBlockTiles = kWarps * kWarpTiles;
constexpr int kStages = STAGES, kCluster = CLUSTER, kAcross = CLUSTER_ACROSS, kDown = kCluster / kAcross;

enum Combine {
  kOneSlice,
  kHere,   // in a second set of accumulators
  kLater,  // by reduce.cu, from `partials`; `splits` blocks share the slices of a tile
};
constexpr Combine kCombine = COMBINE;

// One warp's sums: [tile][4 * token group + c], with c as in ptx/mma.cuh.
using Sums = float[kWarpTiles][kTokens / 2];

// What a block does at once: one output tile, for some or all slices of K.
struct Piece {
  int first_tile, first_token, end_token;
  Range slices;
};

struct Work {
  const u8* weights;
  Float2* partials;  // [slice][token][pair of packed rows]
  Output out;
  int units, tiles, slices, splits;
  int cuts[kMostSlices + 2];       // the first unit of each slice, and then the number of units
  int piece_tokens, token_blocks;  // tokens are dealt evenly, at most kTokens to a piece; kDown divides the blocks
  int band_tokens;

  DEVICE int row_blocks() const { return ceil_div(tiles, kAcross * kBlockTiles); }
  DEVICE int pieces() const { return token_blocks * row_blocks() * splits * kAcross; }
  DEVICE Range units_of(Range of) const { return {cuts[of.begin], cuts[of.end]}; }
  DEVICE const u8* unit_at(int tile, int unit) const { return weights + (i64(tile) * units + unit) * kUnitBytes; }

  // Pieces that run together share a band of tokens and a range of rows, so both stay in L2.
  DEVICE Piece piece(int index) const {
    constexpr int kBandHalves = 2;  // of the width that the host has chosen
    const int full_band = u32(band_tokens) * kBandHalves / (2 * kTokens * kDown);
    const int splits = kCombine == kLater ? this->splits : 1;
    const int rank = index % kCluster, split = index / kCluster % splits, tile = index / kCluster / splits;
    const int band = tile / (full_band * row_blocks()), within = tile % (full_band * row_blocks());
    const int band_size = smaller(full_band, token_blocks / kDown - band * full_band);
    const int token = ((band * full_band + within % band_size) * kDown + rank / kAcross) * piece_tokens;
    return {(within / band_size * kAcross + rank % kAcross) * kBlockTiles, token,
            smaller(token + piece_tokens, out.tokens),
            kCombine == kOneSlice ? Range{0, 1} : share(slices, splits, split)};
  }

  // Takes the sums of one slice. A piece's `totals` start from zero.
  DEVICE void end_slice(const Piece& piece, int slice, const Sums& sums, Sums& totals, int warp, int lane) const {
    if constexpr (kCombine == kHere) {
#pragma unroll
      for (int r = 0; r < kWarpTiles; ++r)
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) totals[r][i] += sums[r][i];
    } else if constexpr (kCombine == kLater) {
      store_partials(piece, slice, sums, warp, lane);
    } else {
      write(piece, sums, warp, lane);
    }
  }

  DEVICE void end_piece(const Piece& piece, const Sums& totals, int warp, int lane) const {
    if constexpr (kCombine == kHere) write(piece, totals, warp, lane);
  }

  // A kernel for products with a residual also serves those without, which saves many compilations. One branch for
  // each piece picks the code.
  DEVICE void write(const Piece& piece, const Sums& sums, int warp, int lane) const {
    if (Output::kResidual && !out.residual) return write_to(out.without_residual(), piece, sums, warp, lane);
    write_to(out, piece, sums, warp, lane);
  }

  // A lane's i-th token, counted from its first, and its sums for that token.
  DEVICE static constexpr int token_at(int i) { return i / 2 * 8 + i % 2; }
  DEVICE static Float2 sums_of(const Sums& sums, int r, int i) {
    return {sums[r][i / 2 * 4 + i % 2], sums[r][i / 2 * 4 + i % 2 + 2]};
  }

 private:
  DEVICE static int pair_of(const Piece& piece, int warp, int lane, int r) {
    return (piece.first_tile + warp * kWarpTiles + r) * 8 + lane / 4;
  }

  DEVICE void store_partials(const Piece& piece, int slice, const Sums& sums, int warp, int lane) const {
    const int token = piece.first_token + lane % 4 * 2, left = piece.end_token - token, stride = opaque(tiles * 8);
#pragma unroll
    for (int r = 0; r < kWarpTiles; ++r) {
      const int pair = pair_of(piece, warp, lane, r);
      if (pair >= stride) continue;
      Float2* to = partials + (i64(slice) * out.tokens + token) * stride + pair;
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        const Float2 both = sums_of(sums, r, i);
        store_if(token_at(i) < left, &to[u64(token_at(i)) * u32(stride)].x, both.x, both.y);
      }
    }
  }

  template <class Out>
  DEVICE static void write_to(const Out& out, const Piece& piece, const Sums& sums, int warp, int lane) {
    constexpr int kAtOnce = kTokens <= 128 ? kTokens / 4 : kTokens / 8;  // residuals in flight together
#pragma unroll
    for (int r = 0; r < kWarpTiles; ++r) {
      const int pair = pair_of(piece, warp, lane, r);
      if (pair >= out.pairs()) continue;
      const Column<Out> column(out, {piece.first_token + lane % 4 * 2, piece.end_token}, pair);
      const u32 bias = out.bias_of(pair);
#pragma unroll
      for (int first = 0; first < kTokens / 4; first += kAtOnce) {
        u32 residuals[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) residuals[i] = column.residual(token_at(first + i));
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          column.store(token_at(first + i), out.finish(sums_of(sums, r, first + i), {bias, residuals[i]}));
      }
    }
  }
};
