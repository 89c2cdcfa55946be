// One unit of K in the ring of a portable tiled matmul: how a block of kWarps warps fetches and multiplies it.
#pragma once

#include "linear/layout.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"

// The weights. Each warp fetches and reads only its own tiles.
template <int kWarps, int kWarpTiles>
struct WeightStage {
  Vector weights[kWarps * kWarpTiles][kUnitBytes / 16];

  // `unit_of(r)` gives the source for the warp's tile r.
  template <class UnitOf>
  DEVICE void request_weights(int warp, int lane, UnitOf unit_of) {
#pragma unroll
    for (int r = 0; r < kWarpTiles; ++r) {
      const int tile = warp * kWarpTiles + r;
      const u8* from = unit_of(r);
#pragma unroll
      for (int c = 0; c < kUnitBytes / 16; c += kWarp)
        if (c + kWarp <= kUnitBytes / 16 || c + lane < kUnitBytes / 16)
          copy_async(&weights[tile][c + lane], from + (c + lane) * 16);
    }
  }

  DEVICE void load(LaneWeights (&own)[kWarpTiles], int warp, int lane) const {
#pragma unroll
    for (int r = 0; r < kWarpTiles; ++r) own[r].load(reinterpret_cast<const u8*>(weights[warp * kWarpTiles + r]), lane);
  }
};

// The inputs, which all warps share.
template <int kTokens, int kWarps>
struct InputStage {
  static constexpr int kRowChunks = kUnitInputs / 8, kRowsAtOnce = kWarps * kWarp / kRowChunks;
  static constexpr int kThreadRows = kTokens / kRowsAtOnce;
  static_assert(kTokens % kRowsAtOnce == 0, "every thread copies the same number of chunks");

  Vector x[kTokens][kRowChunks];  // chunk c of token t sits at c ^ (t % 8), which keeps matrices off shared banks

  // A thread copies 8 inputs of each of its kThreadRows rows.
  DEVICE static int row_of_thread(int i) { return i * kRowsAtOnce + threadIdx.x / kRowChunks; }
  DEVICE static int input_of_thread() { return threadIdx.x % kRowChunks * 8; }

  // Zeros come unless `valid`.
  DEVICE void request_x(int i, const T* from, bool valid) {
    copy_async(&x[row_of_thread(i)][threadIdx.x % kRowChunks ^ row_of_thread(i) % 8], from, valid);
  }

  // Adds to the sums of the first 2 kSums tokens: [tile][4 * group of 8 tokens + c], with c as in ptx/mma.cuh.
  template <int kWarpTiles, int kSums>
  DEVICE void multiply_by(float (&sums)[kWarpTiles][kSums], const LaneWeights (&own)[kWarpTiles], int lane) const {
    [[maybe_unused]] u32 two_steps[4];
#pragma unroll
    for (int step = 0; step < kUnitSteps; ++step) {
      u32 a[kWarpTiles][4];
#pragma unroll
      for (int r = 0; r < kWarpTiles; ++r) own[r].expand(a[r], step);
      // One load brings two steps of 8 tokens, or one step of 16.
      if constexpr (kSums == 4) {
        if (step % 2 == 0) load_matrices(two_steps, &x[lane % 8][(2 * step + lane / 8) ^ lane % 8]);
#pragma unroll
        for (int r = 0; r < kWarpTiles; ++r)
          mma<T>(sums[r], a[r], two_steps[step % 2 * 2], two_steps[step % 2 * 2 + 1]);
      }
#pragma unroll
      for (int group = 0; group + 1 < kSums / 4; group += 2) {
        u32 b[4];
        load_matrices(b, &x[(group + lane / 16) * 8 + lane % 8][(2 * step + lane / 8 % 2) ^ lane % 8]);
#pragma unroll
        for (int i = 0; i < 2 * kWarpTiles; ++i) {
          auto& c = reinterpret_cast<float (&)[4]>(sums[i / 2][4 * (group + i % 2)]);
          mma<T>(c, a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
        }
      }
    }
  }
};

// Both in one slot of a ring.
template <int kTokens, int kWarps, int kWarpTiles>
struct GemmStage : InputStage<kTokens, kWarps>, WeightStage<kWarps, kWarpTiles> {
  template <int kSums>
  DEVICE void multiply(float (&sums)[kWarpTiles][kSums], int warp, int lane) const {
    LaneWeights own[kWarpTiles];
    this->load(own, warp, lane);
    this->multiply_by(sums, own, lane);
  }
};
