// Activations, shared by the elementwise kernel and the matmul epilogues so that fusion changes no bits.
#pragma once

#include "common/kernel.cuh"

constexpr float kLog2E = 1.4426950408889634f;

DEVICE float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp2(-kLog2E * x)); }

DEVICE float softplus(float x) { return fmaxf(x, 0.f) + log1pf(expf(-fabsf(x))); }

DEVICE float gelu(float x) { return 0.5f * x * (1.f + erff(0.70710678118654752f * x)); }

// Uses (1 + tanh(y)) / 2 = sigmoid(2 y).
DEVICE float gelu_tanh(float x) { return x * sigmoid(1.5957691216057308f * fmaf(0.044715f * x * x, x, x)); }
