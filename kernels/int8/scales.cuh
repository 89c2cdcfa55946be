// The scale under which some values are rounded to int8: their largest magnitude becomes 127.
#pragma once

#include "common/kernel.cuh"

// NaN counts as the largest, so that it reaches the result through the scale. `largest` is a magnitude already.
DEVICE float larger_magnitude(float largest, float x) {
  return float_of(larger(bits_of(largest), bits_of(x) & 0x7fffffff));
}

DEVICE float scale_for(float largest) { return largest / 127; }

// Values so small that this would overflow, which only bf16 has, become zeros.
DEVICE float inverse_for(float largest) { return largest > 1e-36f ? 127 / largest : 0.f; }
