// What the recurrence shares with the kernels that it can absorb, so that fusion changes no bits.
#pragma once

#include "common/activation.cuh"

DEVICE float silu(float x) { return x * sigmoid(x); }

// The logarithm of a head's decay. `rate` is negative.
DEVICE float log_decay(float x, float bias, float rate) {
  const float y = x + bias;
  return rate * (fmaxf(y, 0.f) + log1pf(expf(-fabsf(y))));
}

// An element of a vector, over that vector's norm. A vector of zeros stays one.
DEVICE float over_norm(float x, float norm) { return norm == 0.f ? 0.f : x * fast_reciprocal(norm); }
