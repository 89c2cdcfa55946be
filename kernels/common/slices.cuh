// How a long sum is cut up. The cuts depend on its length and the number of slices alone.
#pragma once

#include "common/kernel.cuh"

constexpr int kUnitInputs = 128;
constexpr int kMostSlices = 8;

struct Range {
  int begin, end;

  DEVICE int size() const { return end - begin; }
};

// Part `index` of `count` things dealt to `parts` takers in contiguous, nearly equal runs. The product of `count` and
// `parts` is below 2^32.
DEVICE Range share(int count, int parts, int index) {
  return {int(u32(count) * index / parts), int(u32(count) * (index + 1) / parts)};
}

// The units of one of the finest slices; empty if a short sum has no such slice.
DEVICE Range finest_slice(int units, int index) {
  if (units >= kMostSlices) return share(units, kMostSlices, index);
  return {smaller(index, units), smaller(index + 1, units)};
}
