// What follows an expert's projection, in fp32. NaN stays NaN.
//
// Parameters: FUNCTION, which is kIdentity for the down projection; HAS_GATE, if an output comes from a gate and an up
// row.
#pragma once

#include "common/activation.cuh"

enum class Function { kIdentity, kRelu, kRelu2, kGeluTanh, kSilu, kSwiglu, kSwigluLimitAfter };
constexpr Function kFunction = Function::FUNCTION;
constexpr bool kHasGate = HAS_GATE;

struct Activation {
  float alpha, beta, limit;  // of SwiGLU

  DEVICE float of(float x) const {
    if constexpr (kFunction == Function::kRelu) return larger(x, 0.f);
    if constexpr (kFunction == Function::kRelu2) return larger(x, 0.f) * larger(x, 0.f);
    if constexpr (kFunction == Function::kGeluTanh) return gelu_tanh(x);
    if constexpr (kFunction == Function::kSilu) return x * sigmoid(x);
    if constexpr (kFunction == Function::kSwiglu) return swish(smaller(x, limit));
    if constexpr (kFunction == Function::kSwigluLimitAfter) return smaller(swish(x), limit);
    return x;
  }

  DEVICE float of(float gate, float up) const {
    if constexpr (kFunction == Function::kSwiglu || kFunction == Function::kSwigluLimitAfter)
      up = larger(smaller(up, limit), -limit) + beta;
    return of(gate) * up;
  }

 private:
  DEVICE float swish(float x) const { return x * sigmoid(alpha * x); }
};
