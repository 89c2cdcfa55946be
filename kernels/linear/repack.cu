// Adds rows of stored matrices to as many zeroed packed ones. Each word has one owner in a launch, and launches that
// share a tile run one after another.
#include "linear/layout.cuh"
#include "quantized/stored.cuh"

// Row `first + j * spacing` for every j below a count.
struct Rows {
  int first, spacing;
};

struct Params {
  u8* packed;
  Stored stored;
  Rows from, to;
  int count, k, matrix_tiles;
};

using Sizes = LaneWeights;
constexpr int kThreads = 128;

// The stored row of a packed row, or -1.
DEVICE int source_row(const Params& p, int packed_row) {
  const int at = packed_row - p.to.first, j = at / p.to.spacing;
  return at >= 0 && at % p.to.spacing == 0 && j < p.count ? p.from.first + j * p.from.spacing : -1;
}

DEVICE u32 code_word(const Params& p, const int (&rows)[2], int first_input, int index) {
  constexpr int kRegisters = 16 / kBits;  // fragment registers that one word feeds
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) {
    const int step = (index * kRegisters + i) / 4, r = (index * kRegisters + i) % 4;
    const int row = r % 2 ? rows[1] : rows[0];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int input = first_input + step * kStepInputs + r / 2 * 8 + half;
      if (row < 0 || input >= p.k) continue;
      const u32 code = p.stored.code<kBits>(blockIdx.y, row, input);
      word |= kFp4 ? Fp4<T>::scatter(code, i) << 16 * half
                   : code << (kBits <= 4 ? kBits * i + 16 * half : kBits * (2 * i + half));
    }
  }
  return word;
}

// The scales and zero points of one pair of rows.
DEVICE void add_blocks(const Params& p, u8* unit, const int (&rows)[2], int g, int first_input) {
  u32* scales = reinterpret_cast<u32*>(unit + Sizes::kScalesAt) + g * Sizes::kScaleWords;
  for (int b = 0; b < Sizes::kUnitBlocks; ++b) {
    const int block = (first_input + b * kBlock) / p.stored.block;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows[half] < 0 || block >= p.stored.blocks) continue;
      const u32 scale =
          kFp4 ? p.stored.scale<u8>(blockIdx.y, rows[half], block) : p.stored.scale<u16>(blockIdx.y, rows[half], block);
      scales[b / Sizes::kScalesInHalf] |= scale << (b % Sizes::kScalesInHalf * 8 + 16 * half);
      if constexpr (kZeroPoints) {
        u32* zeros = reinterpret_cast<u32*>(unit + Sizes::kZerosAt) + g * Sizes::kZeroWords;
        const u32 zero = p.stored.zero_point<kBits>(blockIdx.y, rows[half], block);
        zeros[b / Sizes::kZerosInHalf] |= zero << (b % Sizes::kZerosInHalf * kBits + 16 * half);
      }
    }
  }
}

// A block takes one tile of one matrix, and its warps take the units in turn.
NIBBLE_KERNEL(kThreads, 1) {
  await_previous();
  const int lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const int tile = p.to.first / kTileRows + blockIdx.x, units = ceil_div(p.k, kUnitInputs);
  const int rows[2] = {source_row(p, tile * kTileRows + 2 * g), source_row(p, tile * kTileRows + 2 * g + 1)};
  for (int u = threadIdx.x / kWarp; u < units; u += kThreads / kWarp) {
    u8* unit = p.packed + ((i64(blockIdx.y) * p.matrix_tiles + tile) * units + u) * kUnitBytes;
    for (int v = 0; v < Sizes::kCodeWords / 4; ++v) {
      Vector& to = reinterpret_cast<Vector*>(unit)[v * kWarp + lane];
      Vector codes = to;
#pragma unroll
      for (int w = 0; w < 4; ++w) codes.word[w] |= code_word(p, rows, u * kUnitInputs + 2 * t, 4 * v + w);
      to = codes;
    }
    if (!kDense && t == 0) add_blocks(p, unit, rows, g, u * kUnitInputs);
  }
}
