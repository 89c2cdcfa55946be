// What the two matmuls in 8 bits share: how exact sums become outputs.
//
// Parameters: those of linear/gemm_work.cuh, with one slice.
//
// All of K is summed exactly. The sum is multiplied by the token's scale and by the row's, and the product of any
// dominant channel is added. So a token's bits depend on its own row alone, and are the same in both kernels.
#pragma once

#include "int8/weights.cuh"
#include "linear/gemm_work.cuh"

static_assert(kCombine == kOneSlice);

// In the order of `Sums`.
using ExactSums = int[kWarpTiles][kTokens / 2];

// What quantize.cu and row_scales.cu have written.
struct Scales {
  const float* tokens;
  const Dominant* dominants;
  const RowScales* rows;
};

// A lane's share of a piece's scales. It is fetched before the piece is multiplied.
class PieceScales {
 public:
  DEVICE PieceScales(const Scales& scales, const Work& work, const Piece& piece, int warp, int lane) {
#pragma unroll
    for (int i = 0; i < kTokens / kWarp; ++i)
      of_tokens_[i] = scales.tokens[smaller(piece.first_token + i * kWarp + lane, piece.end_token - 1)];
#pragma unroll
    for (int r = 0; r < kWarpTiles; ++r) of_rows_[r] = scales.rows[tile_of(work, piece, warp, r) * 8 + lane / 4].scales;
  }

  DEVICE void apply(Sums& sums, const ExactSums& exact, const Scales& scales, const Work& work, const Piece& piece,
                    int warp, int lane) const {
    u32 dominated = 0;  // a bit for each 32 tokens
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const float scale = fabsf(shuffle(of_tokens_[i / 8], Work::token_at(i % 8) + lane % 4 * 2));
      dominated |= bits_of(of_tokens_[i / 8]) >> 31 << i / 8;
#pragma unroll
      for (int r = 0; r < kWarpTiles; ++r) {
        sums[r][place(i)] = float(exact[r][place(i)]) * scale * of_rows_[r].x;
        sums[r][place(i) + 2] = float(exact[r][place(i) + 2]) * scale * of_rows_[r].y;
      }
    }
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) dominated |= shuffle_xor(dominated, distance);
#pragma unroll
    for (int first = 0; first < kTokens / 4; first += 8) {
      if (!(dominated >> first / 8 & 1)) continue;
#pragma unroll
      for (int i = first; i < first + 8; ++i) {
        const Dominant dominant =
            scales.dominants[smaller(piece.first_token + Work::token_at(i) + lane % 4 * 2, piece.end_token - 1)];
#pragma unroll
        for (int r = 0; r < kWarpTiles; ++r) {
          const Float2 weights = weights_at(work, tile_of(work, piece, warp, r), lane / 4, larger(dominant.channel, 0));
          if (dominant.channel >= 0) {
            sums[r][place(i)] = fmaf(dominant.value, weights.x, sums[r][place(i)]);
            sums[r][place(i) + 2] = fmaf(dominant.value, weights.y, sums[r][place(i) + 2]);
          }
        }
      }
    }
  }

 private:
  // Of the lane's i-th token and its first row in `Sums`.
  DEVICE static constexpr int place(int i) { return i / 2 * 4 + i % 2; }

  DEVICE static int tile_of(const Work& work, const Piece& piece, int warp, int r) {
    return smaller(piece.first_tile + warp * kWarpTiles + r, work.tiles - 1);
  }

  // Rows 2 g and 2 g + 1 of a tile in one channel, picked from the packed weights (linear/layout.cuh).
  DEVICE static Float2 weights_at(const Work& work, int tile, int g, u32 channel) {
    using Sizes = LaneWeights;
    const u32* unit = reinterpret_cast<const u32*>(work.unit_at(tile, channel / kUnitInputs));
    const u32 step = channel / kStepInputs % kUnitSteps, block = channel % kUnitInputs / kBlock;
    const u32 codes =
        unit[(step / 4 * kWarp + 4 * g + channel % 8 / 2) * 4 + step % 4] >> (channel % 2 * 16 + (channel & 8));
    const u32 scales = unit[Sizes::kScalesAt / 4 + g * Sizes::kScaleWords + block];
    const u32 zeros =
        kZeroPoints ? unit[Sizes::kZerosAt / 4 + g * Sizes::kZeroWords + block / 4] >> block % 4 * 4 : 0x00080008;
    return {float(int(codes & 15) - int(zeros & 15)) * low_of<T>(scales),
            float(int(codes >> 4 & 15) - int(zeros >> 16 & 15)) * high_of<T>(scales)};
  }

  float of_tokens_[kTokens / kWarp];
  Float2 of_rows_[kWarpTiles];
};
