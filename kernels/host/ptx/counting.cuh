// Host twin of ptx/counting.cuh.
#pragma once

#include "common/kernel.cuh"

DEVICE int count_ones(u32 bits) { return __builtin_popcount(bits); }

DEVICE u32 warp_total(u32 value) {
  for (int distance = kWarp / 2; distance; distance /= 2) value += shuffle_xor(value, distance);
  return value;
}
