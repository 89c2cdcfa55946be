// How both operands of a product in 8 bits are turned before they are rounded, and where their bytes go.
//
// Each unit of 128 channels gets fixed signs, and is multiplied by the Hadamard matrix whose entry (i, j) is -1 if
// i & j has an odd number of bits. That multiplies every product by 128, and spreads a large value over its whole unit,
// so that one scale serves a whole row. The signs keep a unit's mean from piling up in its first result.
//
// Result 64 h + 16 s + 4 t + i of a unit becomes its byte 64 h + 16 t + 4 s + i. Those 16 bytes are what lane t of
// a quad holds of the weights.
#pragma once

#include "common/pairs.cuh"
#include "common/slices.cuh"

// Whether channel 4 t + i of every 16 is negated.
DEVICE constexpr bool is_negated(int t, int i) { return (t == 3) != (i == 3); }

// The part of the Hadamard matrix that mixes `values` whose indices differ in the bits from kFirst up.
template <int kFirst, int kCount>
DEVICE void butterflies(float (&values)[kCount]) {
#pragma unroll
  for (int distance = kFirst; distance < kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const float low = values[i], high = values[i + distance];
      values[i] = low + high, values[i + distance] = low - high;
    }
  }
}

// NaN counts as the largest, so that it reaches the result through the scale. `largest` is a magnitude already.
DEVICE float larger_magnitude(float largest, float x) {
  return float_of(larger(bits_of(largest), bits_of(x) & 0x7fffffff));
}

// A row's largest magnitude becomes 127.
DEVICE float scale_for(float largest) { return largest / 127; }

// Values so small that this would overflow, which only bf16 has, become zeros.
DEVICE float inverse_for(float largest) { return largest > 1e-36f ? 127 / largest : 0.f; }

// The bytes of 16 values.
DEVICE Vector to_bytes(const float* values, float inverse) {
  // Added to 1.5 x 2^23, a number is rounded to an integer, whose two's complement is then the low byte.
  const auto code = [&](int i) { return bits_of(fmaf(values[i], inverse, 0x1.8p23f)); };
  Vector bytes;
#pragma unroll
  for (int i = 0; i < 16; i += 4)
    bytes.word[i / 4] =
        pick_bytes(pick_bytes(code(i), code(i + 1), 0x40), pick_bytes(code(i + 2), code(i + 3), 0x40), 0x5410);
  return bytes;
}

// A channel that has over half of its token's sum of squares would still take most of the bytes' range, and the first
// tokens of a text often have one. It is left out of the bytes, and multiplied exactly.
struct alignas(8) Dominant {
  float value;
  int channel;  // or -1
};
