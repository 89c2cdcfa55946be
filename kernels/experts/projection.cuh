// One projection of all experts in the packed layout (linear/layout.cuh), and the way from its sums to its outputs.
//
// The experts' matrices follow one another, and a shared expert's comes last. With a gate, packed rows 2j and 2j + 1
// give output j; without, they give outputs 2j and 2j + 1. An output is rounded once, after the bias and the
// activation.
#pragma once

#include "common/pairs.cuh"
#include "experts/activation.cuh"
#include "linear/layout.cuh"

constexpr int kTilePairs = kTileRows / 2;

// What one pair of packed rows needs besides its sums. Loading it is a step of its own, so that it can be done early.
struct Constants {
  float scale;
  u32 bias;
};

struct Projection {
  const u8* weights;
  const u32* bias;      // [expert, pair of packed rows], or null
  const float* scales;  // by expert, or null
  Activation activation;
  int tiles, units, k;  // of one expert

  template <class W = LaneWeights>
  DEVICE const u8* unit_at(int expert, int tile, int unit) const {
    return weights + (i64(expert * tiles + tile) * units + unit) * W::kUnitBytes;
  }

  DEVICE Constants constants(int expert, int pair) const {
    return {scales ? scales[expert] : 1, bias ? bias[i64(expert) * tiles * kTilePairs + pair] : 0};
  }

  // Before the activation.
  DEVICE static Float2 linear(Float2 sums, Constants constants) {
    return {fmaf(sums.x, constants.scale, low_of<T>(constants.bias)),
            fmaf(sums.y, constants.scale, high_of<T>(constants.bias))};
  }

  // The two outputs; or, with a gate, the one output in the low half.
  DEVICE u32 finish(Float2 sums, Constants constants) const {
    const auto [even, odd] = linear(sums, constants);
    if constexpr (kHasGate) return from_float<T>(activation.of(even, odd)).bits;
    return pack_pair<T>(activation.of(even), activation.of(odd));
  }
};

// The bits of what `finish` gives.
template <bool kOne>
struct OutputsOf {
  using Bits = u32;
};
template <>
struct OutputsOf<true> {
  using Bits = u16;
};
using Outputs = OutputsOf<kHasGate>::Bits;
