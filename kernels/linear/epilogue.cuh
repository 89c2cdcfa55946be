// From a pair of fp32 sums to the output. Every step rounds to T, as the separate nodes would.
//
// With a gate, packed rows 2j and 2j + 1 give output j; without, they give outputs 2j and 2j + 1.
#pragma once

#include "common/activation.cuh"
#include "common/pairs.cuh"
#include "linear/layout.cuh"
#include "ptx/predicated.cuh"

enum Gate { kNoGate, kSilu, kGelu, kGeluTanh };

// What is added to a pair of sums. Loading it is a step of its own, so that kernels can do it ahead of time.
struct Addends {
  u32 bias, residual;
};
// A pair of -0. Adding it changes no value, so it can stand for an absent addend and save a branch.
constexpr u32 kNothing = 0x80008000;

// Where a product's outputs go, and what happens to them on the way. With kOddWidth the last pair of a row is half.
template <Gate kGate_, bool kResidual_, bool kOddWidth_>
struct Epilogue {
  static constexpr Gate kGate = kGate_;
  static constexpr bool kResidual = kResidual_, kOddWidth = kOddWidth_;

  T* y;                 // [tokens, width]
  const u32* bias;      // by pair of packed rows, or null
  const u32* residual;  // its rows are padded to whole pairs
  i64 residual_stride;  // in pairs
  int tokens, width;

  DEVICE Epilogue<kGate, false, kOddWidth> without_residual() const { return {y, bias, nullptr, 0, tokens, width}; }

  DEVICE int pairs() const { return kGate ? width : (width + 1) / 2; }
  DEVICE bool holds(int token, int pair) const { return token < tokens && pair < pairs(); }

  DEVICE u32 bias_of(int pair) const { return bias ? bias[pair] : 0; }
  DEVICE u32 residual_of(int token, int pair) const { return kResidual ? residual[token * residual_stride + pair] : 0; }
  DEVICE Addends addends(int token, int pair) const { return {bias_of(pair), residual_of(token, pair)}; }

  // The two outputs; or, with a gate, the one output in the low half.
  DEVICE u32 finish(Float2 sums, Addends addends) const {
    u32 both = pack_pair<T>(sums.x, sums.y);
    if (bias) both = fma_pair<T>(both, kOnes, addends.bias);
    return after_bias(both, addends.residual);
  }

  // The same from the rounded sums, where an absent addend is `kNothing`.
  DEVICE static u32 of_rounded(u32 both, Addends addends) {
    return after_bias(fma_pair<T>(both, kOnes, addends.bias), addends.residual);
  }

  DEVICE static u32 after_bias(u32 both, u32 residual) {
    if constexpr (kGate == kNoGate) return kResidual ? fma_pair<T>(both, kOnes, residual) : both;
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

// One pair of outputs in a range of tokens, counted from its first. Nothing here branches, so that many tokens overlap.
template <class Output>
class Column {
  static constexpr Gate kGate = Output::kGate;
  static constexpr bool kResidual = Output::kResidual, kOddWidth = Output::kOddWidth;

 public:
  DEVICE Column(const Output& out, Range tokens, int pair)
      : y_(reinterpret_cast<u8*>(out.y + i64(tokens.begin) * out.width + pair * (kGate ? 1 : 2))),
        residual_(out.residual + tokens.begin * out.residual_stride + pair),
        y_bytes_(opaque(out.width * 2)),
        residual_stride_(opaque(int(out.residual_stride))),
        tokens_(tokens.size()),
        whole_(2 * pair + 1 < out.width) {}

  DEVICE u32 residual(int token) const {
    return kResidual ? load_if(token < tokens_, residual_ + u64(token) * residual_stride_) : 0;
  }

  DEVICE void store(int token, u32 value) const {
    u16* to = reinterpret_cast<u16*>(y_ + u64(token) * y_bytes_);
    if constexpr (kGate == kNoGate && !kOddWidth) return store_if(token < tokens_, reinterpret_cast<u32*>(to), value);
    store_if(token < tokens_, to, u16(value));
    if constexpr (kOddWidth) store_if(token < tokens_ && whole_, to + 1, u16(value >> 16));
  }

 private:
  u8* y_;
  const u32* residual_;
  u32 y_bytes_, residual_stride_;
  int tokens_;
  bool whole_;
};
