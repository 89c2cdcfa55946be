// From a pair of fp32 sums to the output. Every step rounds to T, as the separate nodes would.
//
// Parameters: RESIDUAL; ODD_WIDTH; GATE.
// With a gate, packed rows 2j and 2j + 1 give output j; without, they give outputs 2j and 2j + 1.
#pragma once

#include "common/activation.cuh"
#include "common/pairs.cuh"
#include "linear/layout.cuh"

enum Gate { kNoGate, kSilu, kGelu, kGeluTanh };
constexpr Gate kGate = GATE;
constexpr bool kResidual = RESIDUAL, kOddWidth = ODD_WIDTH;

// What is added to a pair of sums. Loading it is a step of its own, so that kernels can do it ahead of time.
struct Addends {
  u32 bias, residual;
};

struct Output {
  T* y;                 // [tokens, width]
  const u32* bias;      // by pair of packed rows, or null
  const u32* residual;  // its rows are padded to whole pairs
  i64 residual_stride;  // in pairs
  int tokens, width;

  // The part for a run of tokens. Addresses that follow from it are worked out only when they are used.
  DEVICE Output of_tokens(Range run) const {
    const int own_width = opaque(width), own_stride = opaque(int(residual_stride));
    return {y + i64(run.begin) * own_width,
            bias,
            residual + run.begin * residual_stride,
            own_stride,
            run.size(),
            own_width};
  }

  DEVICE int pairs() const { return kGate ? width : (width + 1) / 2; }
  DEVICE bool holds(int token, int pair) const { return token < tokens && pair < pairs(); }

  DEVICE u32 bias_of(int pair) const { return bias ? bias[pair] : 0; }
  DEVICE u32 residual_of(int token, int pair) const { return kResidual ? residual[token * residual_stride + pair] : 0; }
  DEVICE Addends addends(int token, int pair) const { return {bias_of(pair), residual_of(token, pair)}; }

  // The two outputs; or, with a gate, the one output in the low half.
  DEVICE u32 finish(Float2 sums, Addends addends) const {
    u32 both = pack_pair<T>(sums.x, sums.y);
    if (bias) both = fma_pair<T>(both, kOnes, addends.bias);
    if constexpr (kGate == kNoGate) return kResidual ? fma_pair<T>(both, kOnes, addends.residual) : both;
    const float x = low_of<T>(both);
    const float active = kGate == kSilu ? x * rounded<T>(sigmoid(x)) : kGate == kGelu ? gelu(x) : gelu_tanh(x);
    return from_float<T>(rounded<T>(active) * high_of<T>(both)).bits;
  }

  DEVICE void store(int token, int pair, u32 value) const {
    T* row = y + i64(token) * width;
    if constexpr (kGate != kNoGate) {
      row[pair] = T{u16(value)};
    } else if constexpr (!kOddWidth) {
      reinterpret_cast<u32*>(row)[pair] = value;
    } else {
      row[2 * pair] = T{u16(value)};
      if (2 * pair + 1 < width) row[2 * pair + 1] = T{u16(value >> 16)};
    }
  }
};
