// The one weight layout, and how it becomes tensor-core fragments. `linear/layout.rs` mirrors the sizes.
//
// Parameters: ELEMENT; BITS (2, 4, 8, or 16 for dense weights); BLOCK (inputs a scale, at most 128); ZERO_POINTS; FP4,
// if codes are 4-bit floats (fp4.cuh) and no integers.
//
// A tile is 16 weight rows and a unit is 128 inputs of one tile. A tile's units are contiguous, and tiles follow one
// another. Rows 2g and 2g + 1 of a tile are rows g and g + 8 of the mma fragment, so a lane gets neighbouring outputs.
// Padding rows and inputs expand to finite values. A unit holds:
//
//   codes        BITS / 2 vectors of 32 lanes x 16 bytes: each lane's fragments for the 8 steps of 16 inputs
//   scales       for each g, words whose low half serves row 2g and whose high half serves row 2g + 1: a half is one
//                block's scale, or with FP4 two blocks' of a byte each
//   zero points  for each g, words that are divided likewise
#pragma once

#include "common/kernel.cuh"
#include "common/slices.cuh"
#include "linear/fp4.cuh"

using T = ELEMENT;
constexpr int kTileRows = 16, kStepInputs = 16, kUnitSteps = kUnitInputs / kStepInputs;
constexpr u32 kOnes = kSame<T, f16> ? 0x3c003c00 : 0x3f803f80;

template <int kCount>
struct alignas(kCount % 4 == 0   ? 16
               : kCount % 2 == 0 ? 8
                                 : 4) Words {
  u32 word[kCount ? kCount : 1];
};

// One lane's share of a unit in this format, and the format's sizes.
template <int kBits, int kBlock, bool kZeroPoints, bool kFp4>
struct LaneWeightsOf {
  static constexpr bool kDense = kBits == 16, kHasByteCodes = kBits == 8;
  static constexpr int kUnitBlocks = kDense ? 0 : kUnitInputs / kBlock;
  static constexpr int kCodeWords = 2 * kBits;  // of one lane
  static constexpr int kScalesInHalf = kFp4 ? 2 : 1, kZerosInHalf = 16 / kBits;
  static constexpr int kScaleWords = kUnitBlocks / kScalesInHalf;                           // of one g
  static constexpr int kZeroWords = kZeroPoints ? ceil_div(kUnitBlocks, kZerosInHalf) : 0;  // of one g
  static constexpr int kScalesAt = kCodeWords * kWarp * 4, kZerosAt = kScalesAt + 8 * kScaleWords * 4;
  static constexpr int kUnitBytes = kZerosAt + 8 * kZeroWords * 4;
  static_assert(kUnitBytes % 16 == 0, "units are copied 16 bytes at a time");

  Vector codes[kCodeWords / 4];
  Words<kScaleWords> scales;
  Words<kZeroWords> zeros;

  DEVICE void load(const u8* unit, int lane) {
#pragma unroll
    for (int v = 0; v < kCodeWords / 4; ++v) codes[v] = reinterpret_cast<const Vector*>(unit)[v * kWarp + lane];
    if constexpr (!kDense) scales = reinterpret_cast<const Words<kScaleWords>*>(unit + kScalesAt)[lane / 4];
    if constexpr (kZeroPoints) zeros = reinterpret_cast<const Words<kZeroWords>*>(unit + kZerosAt)[lane / 4];
  }

  // A word that depends on each of those loads.
  DEVICE u32 witness() const {
    u32 mixed = 0;
#pragma unroll
    for (const Vector& vector : codes) mixed ^= vector.word[0];
#pragma unroll
    for (int i = 0; i < kScaleWords; i += alignof(Words<kScaleWords>) / 4) mixed ^= scales.word[i];
#pragma unroll
    for (int i = 0; i < kZeroWords; i += alignof(Words<kZeroWords>) / 4) mixed ^= zeros.word[i];
    return mixed;
  }

  // The A fragment of one step: (code - zero point) * scale, rounded once to T. `step` is known at compile time.
  DEVICE void expand(u32 (&a)[4], int step) const {
    if constexpr (kDense) {
#pragma unroll
      for (int r = 0; r < 4; ++r) a[r] = codes[step].word[r];
    } else {
      const int block = step * kStepInputs / kBlock;
      if constexpr (kFp4) Fp4<T>::expand(a, code_word(step));
      if constexpr (kBits <= 4 && !kFp4) center_fields(a, step_codes(step), zero_pair(block));
      if constexpr (kHasByteCodes) center_bytes(a, step, zero_pair(block));
      const u32 even = spread_half<0>(scale_pair(block)), odd = spread_half<1>(scale_pair(block));
#pragma unroll
      for (int r = 0; r < 4; ++r) a[r] = multiply_pair<T>(a[r], r % 2 ? odd : even);
    }
  }

  // Both rows' zero points, in the low bits of the two halves. Higher bits are junk.
  DEVICE u32 zero_pair(int block) const {
    if constexpr (kZeroPoints) return zeros.word[block / kZerosInHalf] >> (block % kZerosInHalf * kBits);
    return 0x00010001u << (kBits - 1);
  }

 private:
  DEVICE u32 code_word(int index) const { return codes[index / 4].word[index % 4]; }

  // For codes of at most 4 bits: a word whose halves begin with the step's.
  DEVICE u32 step_codes(int step) const { return kBits == 4 ? code_word(step) : code_word(step / 2) >> step % 2 * 8; }

  DEVICE u32 scale_pair(int block) const {
    if constexpr (kFp4) return Fp4<T>::template scales<kBlock>(scales.word[block / 2] >> block % 2 * 8);
    return scales.word[block];
  }

  // Code r of the word's half h is half h of register r. A code put into the mantissa of 1024 (fp16) or 128 (bf16)
  // adds to it exactly. fp16 has room for a nibble four bits higher too, which saves two shifts.
  DEVICE static void center_fields(u32 (&a)[4], u32 word, u32 zero) {
    constexpr u32 kFields = kBits == 2 ? 0x00030003 : 0x000f000f, kSigns = 0x80008000;
    constexpr u32 kBase = kSame<T, f16> ? 0x64006400 : 0x43004300;
    u32 offsets = kZeroPoints ? mask_and_set(zero, kFields, kBase | kSigns) : zero | kBase | kSigns;
    if constexpr (kSame<T, f16> && kBits == 4) {
      constexpr u32 kSixteenths = 0x2c002c00;
      // The odd row's code arrives as 64 + code, so its offset moves from -1024 - zero to -64 - zero.
      offsets = kZeroPoints ? fma_pair<T>(offsets, kOnes, 0x63800000) : 0xd480e408;
#pragma unroll
      for (int r = 0; r < 4; r += 2) {
        a[r] = fma_pair<T>(mask_and_set(word >> 4 * r, kFields, kBase), kOnes, spread_half<0>(offsets));
        a[r + 1] = fma_pair<T>(mask_and_set(word >> 4 * r, kFields << 4, kBase), kSixteenths, spread_half<1>(offsets));
      }
    } else {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const u32 offset = r % 2 ? spread_half<1>(offsets) : spread_half<0>(offsets);
        a[r] = fma_pair<T>(mask_and_set(word >> kBits * r, kFields, kBase), kOnes, offset);
      }
    }
  }

  // Bytes 2 (r % 2) and 2 (r % 2) + 1 of the step's word r / 2 are the halves of register r.
  DEVICE void center_bytes(u32 (&a)[4], int step, u32 zero) const {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const u32 word = code_word(2 * step + r / 2), first = r % 2 * 2;
      if constexpr (kSame<T, f16>) {
        const u32 offset = pick_bytes(zero, 0xe4, 0x4040 + 0x0101 * first);
        a[r] = fma_pair<T>(pick_bytes(word, 0x64, 0x4140 + 0x0101 * first), kOnes, offset);
      } else {  // bf16's mantissa is too short for a byte, so use that of 2^23 in fp32
        const auto widen = [](u32 bytes, u32 at) { return float_of(pick_bytes(bytes, 0x4b000000, 0x7440 + at)); };
        a[r] = pack_pair<T>(widen(word, first) - widen(zero, first), widen(word, first + 1) - widen(zero, first));
      }
    }
  }
};

// The format of the parameters. Only the one-kernel step has a second, for its experts.
constexpr int kBits = BITS, kBlock = BLOCK;
constexpr bool kZeroPoints = ZERO_POINTS, kFp4 = FP4;
using LaneWeights = LaneWeightsOf<kBits, kBlock, kZeroPoints, kFp4>;
constexpr bool kDense = LaneWeights::kDense;
constexpr int kUnitBytes = LaneWeights::kUnitBytes;
static_assert(kUnitBytes == UNIT_BYTES, "the host and the kernel disagree on the layout");
