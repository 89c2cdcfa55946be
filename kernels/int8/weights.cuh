// How 4-bit weights are turned (rotation.cuh), by a warp for each unit.
//
// Parameters: those of linear/layout.cuh, for 4-bit integer codes.
#pragma once

#include "int8/rotation.cuh"
#include "linear/layout.cuh"
#include "ptx/mma.cuh"

static_assert(kBits == 4 && !kFp4, "only 4-bit integers are rounded to int8");

// Those of rows 2 g and 2 g + 1 of a tile. `scales` also take the rotation's factor out again.
struct RowScales {
  Float2 scales, inverses;
};

// The tensor cores mix the 16 channels of each step, and additions then mix the steps.
class WeightRotation {
 public:
  // For rows 2 g and 2 g + 1: result 16 step + 4 t + i is at 4 step + i.
  using Results = float[2][4 * kUnitSteps];

  DEVICE explicit WeightRotation(int lane) : t_(lane % 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int result = lane / 8 * 4 + i / 2 * 2 + lane / 4 % 2, channel = 2 * t_ + i % 2 * 8;
      matrix_[i / 2][i % 2] = kOnes | sign_of(channel, result) << 15 | sign_of(channel + 1, result) << 31;
    }
  }

  // Channels from `channels` on count as zeros.
  DEVICE void apply(Results& results, const LaneWeights& weights, int channels) const {
#pragma unroll
    for (int step = 0; step < kUnitSteps; ++step) {
      u32 a[4];
      weights.expand(a, step);
      if (channels < kUnitInputs) {
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const int left = channels - (step * kStepInputs + r / 2 * 8 + 2 * t_);
          a[r] &= left > 1 ? ~0u : left == 1 ? 0xffff : 0;
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float c[4] = {};
        mma<T>(c, a, matrix_[half][0], matrix_[half][1]);
#pragma unroll
        for (int i = 0; i < 4; ++i) results[i / 2][4 * step + 2 * half + i % 2] = c[i];
      }
    }
    butterflies<4>(results[0]), butterflies<4>(results[1]);
  }

 private:
  DEVICE static u32 sign_of(int channel, int result) {
    // Bit n of this number is the parity of n.
    return (0x6996 >> (channel & result) & 1) ^ is_negated(channel / 4, channel % 4);
  }

  int t_;
  u32 matrix_[2][2];  // two B fragments
};
