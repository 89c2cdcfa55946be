// A narrow dense matrix that a GEMV's last blocks multiply by, while the others take its own matrix.
//
// It is in the layout of layout.cuh, with 16 bits. So few weights need no ring: they are brought into L2 before the
// wait, and go from there to registers.
#pragma once

#include "linear/weight_ring.cuh"

// A lane's fragments of one unit.
struct SideUnit {
  Vector steps[kUnitSteps];
};

struct Side {
  static constexpr int kBlockTiles = 2, kUnitVectors = kUnitSteps * kWarp, kLineVectors = 8;

  const Vector* weights;
  int first_block, tiles;

  DEVICE Range run() const {
    const int begin = (blockIdx.x - first_block) * kBlockTiles;
    return {begin, smaller(begin + kBlockTiles, tiles)};
  }

  // A tile has `units` units.
  DEVICE void prefetch(int tile, int units, Range slice, int lane) const {
    const Vector* first = weights + (i64(tile) * units + slice.begin) * kUnitVectors;
    for (int at = lane * kLineVectors; kPrefetch && at < slice.size() * kUnitVectors; at += kWarp * kLineVectors)
      prefetch_line(first + at);
  }

  DEVICE SideUnit load(int tile, int units, int unit, int lane) const {
    SideUnit loaded;
#pragma unroll
    for (int step = 0; step < kUnitSteps; ++step)
      loaded.steps[step] = weights[(i64(tile) * units + unit) * kUnitVectors + step * kWarp + lane];
    return loaded;
  }
};
