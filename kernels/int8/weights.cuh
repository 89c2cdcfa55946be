// How 4-bit weights become int8 fragments in registers, under one scale a row.
//
// Parameters: those of linear/layout.cuh, for 4-bit integer codes.
//
// A row's scale is the largest magnitude that any of its blocks can hold, over 127. A weight becomes the integer
// nearest to (code - zero point) * ratio, where the ratio of the block's scale to the row's is rounded to fp16.
//
// An int8 `mma` gives a lane four neighbours in k where the layout has two and two. So of each 16 inputs, places
// 4 t to 4 t + 3 hold inputs 2 t, 2 t + 1, 2 t + 8 and 2 t + 9, and quantize.cu puts x in that order too.
#pragma once

#include "common/pairs.cuh"
#include "int8/scales.cuh"
#include "linear/layout.cuh"

static_assert(kBits == 4 && !kFp4, "only 4-bit integers are rounded to int8");

// The steps of 32 inputs in a unit.
constexpr int kByteSteps = kUnitInputs / 32;

// Those of rows 2 g and 2 g + 1 of a tile.
struct RowScales {
  Float2 scales, inverses;
};

// The A fragment of one step. `step` is known at compile time.
DEVICE void to_bytes(u32 (&a)[4], const LaneWeights& weights, Float2 inverses, int step) {
  constexpr u32 kNibbles = 0x000f000f, k1024 = 0x64006400, kHalfOnes = 0x3c003c00, kSixteenths = 0x2c002c00;
  // In fp16, 1536 + n has the two's complement of n in its low byte.
  constexpr u32 k1536 = 0x66006600, kSigns = 0x80008000;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int index = 2 * step + half, block = index * kStepInputs / kBlock;
    const u32 scales = weights.scales.word[block], word = weights.codes[index / 4].word[index % 4];
    const u32 ratios = pack_pair<f16>(low_of<T>(scales) * inverses.x, high_of<T>(scales) * inverses.y);
    // The even row's code arrives as 1024 + code, and the odd row's as 64 + code.
    u32 offsets = 0xd480e408;
    if constexpr (kZeroPoints)
      offsets = fma_pair<f16>(mask_and_set(weights.zero_pair(block), kNibbles, k1024 | kSigns), kHalfOnes, 0x63800000);
    u32 even[2], odd[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      even[i] = fma_pair<f16>(mask_and_set(word >> 8 * i, kNibbles, k1024), kHalfOnes, spread_half<0>(offsets));
      odd[i] = fma_pair<f16>(mask_and_set(word >> 8 * i, kNibbles << 4, k1024), kSixteenths, spread_half<1>(offsets));
      even[i] = fma_pair<f16>(even[i], spread_half<0>(ratios), k1536);
      odd[i] = fma_pair<f16>(odd[i], spread_half<1>(ratios), k1536);
    }
    a[2 * half] = pick_bytes(even[0], even[1], 0x6420), a[2 * half + 1] = pick_bytes(odd[0], odd[1], 0x6420);
  }
}
