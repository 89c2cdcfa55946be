// A narrow dense matrix that a GEMV's last blocks multiply the same x by, while the others take the main matrix. It
// saves a hybrid's layer the launch for its gates' projections. The one-kernel step multiplies a dense router in the
// same way.
//
// It is in the layout of layout.cuh, with 16 bits. So few weights need no ring: they are brought into L2 before the
// wait, and go from there to registers.
#pragma once

#include "linear/multiply.cuh"

// A lane's fragments of one unit.
struct NarrowUnit {
  Vector steps[kUnitSteps];

  // Adds its product with x, as in multiply.cuh.
  DEVICE void multiply(float (&sums)[4], const Vector* x) const {
#pragma unroll
    for (int step = 0; step < kUnitSteps; step += 2) {
      u32 b[4];
      load_matrices(b, x + 2 * step);
#pragma unroll
      for (int i = 0; i < 2; ++i) mma<T>(sums, steps[step + i].word, b[2 * i], b[2 * i + 1]);
    }
  }
};

struct NarrowMatrix {
  static constexpr int kBlockTiles = 2, kUnitVectors = kUnitSteps * kWarp, kLineVectors = 8;

  const Vector* weights;
  int first_block, tiles;

  DEVICE bool has_this_block() const { return int(blockIdx.x) >= first_block; }

  DEVICE Range own_tiles() const {
    const int begin = (blockIdx.x - first_block) * kBlockTiles;
    return {begin, smaller(begin + kBlockTiles, tiles)};
  }

  // A tile has `units` units.
  DEVICE void prefetch(int tile, int units, Range slice, int lane) const {
    const Vector* first = weights + (i64(tile) * units + slice.begin) * kUnitVectors;
    for (int at = lane * kLineVectors; at < slice.size() * kUnitVectors; at += kWarp * kLineVectors)
      prefetch_line(first + at);
  }

  DEVICE NarrowUnit load(int tile, int units, int unit, int lane) const {
    NarrowUnit loaded;
#pragma unroll
    for (int step = 0; step < kUnitSteps; ++step)
      loaded.steps[step] = weights[(i64(tile) * units + unit) * kUnitVectors + step * kWarp + lane];
    return loaded;
  }
};

// One warp's slice of one tile of the narrow matrix. It stands in for a `WeightRing`.
template <bool kPrefetch>
struct NarrowSlice {
  static constexpr int kCopyGroups = 0;

  const NarrowMatrix& matrix;
  int tile, units;
  Range slice;
  int lane;

  DEVICE void fill(Range slots) const {
    if (kPrefetch && slots.begin == 0 && tile < matrix.tiles) matrix.prefetch(tile, units, slice, lane);
  }
  DEVICE bool all_requested() const { return true; }
};

// As in multiply.cuh.
template <bool kPrefetch>
DEVICE void multiply(float (&sums)[4], const NarrowSlice<kPrefetch>& from, int units, const Vector* x) {
#pragma unroll 1
  for (int unit = 0; unit < units; ++unit, x += kUnitChunks)
    from.matrix.load(from.tile, from.units, from.slice.begin + unit, from.lane).multiply(sums, x);
}

// At most kMost units from the start of a slice, held in registers until x is there.
template <int kMost>
class EarlyUnits {
 public:
  DEVICE explicit EarlyUnits(const NarrowSlice<false>& from) : count_(smaller(from.slice.size(), kMost)) {
#pragma unroll
    for (int i = 0; i < kMost; ++i)
      if (i < count_) units_[i] = from.matrix.load(from.tile, from.units, from.slice.begin + i, from.lane);
  }

  // Returns their number.
  DEVICE int multiply(float (&sums)[4], const Vector* x) const {
#pragma unroll
    for (int i = 0; i < kMost; ++i)
      if (i < count_) units_[i].multiply(sums, x + i * kUnitChunks);
    return count_;
  }

 private:
  NarrowUnit units_[larger(kMost, 1)] = {};
  int count_;
};
