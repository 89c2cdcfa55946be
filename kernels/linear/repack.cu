// Adds the rows of one ONNX weight to a zeroed packed matrix. Source row r becomes packed row first + r * spacing.
// Each word has one owner in a launch, and launches that share a tile run one after another.
#include "linear/layout.cuh"

struct Params {
  u8* packed;
  const u8* codes;
  const u16* scales;
  const u8* zero_points;
  i64 row_stride, input_stride;  // of `codes`, in codes
  int rows, k, block;
  int first, spacing;
};

constexpr int kThreads = 128;

// The source row of a packed row, or -1.
DEVICE int source_row(const Params& p, int packed_row) {
  const int at = packed_row - p.first;
  return at >= 0 && at % p.spacing == 0 && at / p.spacing < p.rows ? at / p.spacing : -1;
}

DEVICE u32 field(const u8* data, i64 index) {
  if constexpr (kDense) return reinterpret_cast<const u16*>(data)[index];
  return data[index * kBits / 8] >> (index * kBits % 8) & ((1 << kBits) - 1);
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
      const int shift = kBits == 4 ? 4 * i + 16 * half : kBits * (2 * i + half);
      if (row >= 0 && input < p.k) word |= field(p.codes, row * p.row_stride + input * p.input_stride) << shift;
    }
  }
  return word;
}

// The scales and zero points of one pair of rows.
DEVICE void add_blocks(const Params& p, u8* unit, const int (&rows)[2], int g, int first_input) {
  const i64 blocks = ceil_div(p.k, p.block), zeros_in_row = ceil_div<i64>(blocks * kBits, 8) * 8 / kBits;
  for (int b = 0; b < kUnitBlocks; ++b) {
    const int block = (first_input + b * kBlock) / p.block;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows[half] < 0 || block >= blocks) continue;
      u32* scales = reinterpret_cast<u32*>(unit + kScalesAt) + g * kUnitBlocks;
      scales[b] |= u32(p.scales[rows[half] * blocks + block]) << 16 * half;
      if constexpr (kZeroPoints) {
        u32* zeros = reinterpret_cast<u32*>(unit + kZerosAt) + g * kZeroWords;
        const u32 zero = field(p.zero_points, rows[half] * zeros_in_row + block);
        zeros[b / kZerosInHalf] |= zero << (b % kZerosInHalf * kBits + 16 * half);
      }
    }
  }
}

// A block takes one tile, and its warps take the units in turn.
NIBBLE_KERNEL(kThreads, 1) {
  await_previous();
  const int lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const int tile = p.first / kTileRows + blockIdx.x, units = ceil_div(p.k, kUnitInputs);
  const int rows[2] = {source_row(p, tile * kTileRows + 2 * g), source_row(p, tile * kTileRows + 2 * g + 1)};
  for (int u = threadIdx.x / kWarp; u < units; u += kThreads / kWarp) {
    u8* unit = p.packed + (i64(tile) * units + u) * kUnitBytes;
    for (int v = 0; v < kCodeWords / 4; ++v) {
      Vector& to = reinterpret_cast<Vector*>(unit)[v * kWarp + lane];
      Vector codes = to;
#pragma unroll
      for (int w = 0; w < 4; ++w) codes.word[w] |= code_word(p, rows, u * kUnitInputs + 2 * t, 4 * v + w);
      to = codes;
    }
    if (!kDense && t == 0) add_blocks(p, unit, rows, g, u * kUnitInputs);
  }
}
