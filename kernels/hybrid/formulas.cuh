// What the recurrence shares with the kernels that it can absorb, so that fusion changes no bits.
#pragma once

#include "common/activation.cuh"

// Neighbouring elements that move as one.
template <class V, int kCount>
struct alignas(sizeof(V) * kCount) Pack {
  V at[kCount];
};

DEVICE float silu(float x) { return x * sigmoid(x); }

// The logarithm of a head's decay. `rate` is negative.
DEVICE float log_decay(float x, float bias, float rate) {
  const float y = x + bias;
  return rate * (fmaxf(y, 0.f) + log1pf(expf(-fabsf(y))));
}

// An element of a vector, over that vector's norm. A vector of zeros stays one.
DEVICE float over_norm(float x, float norm) {
  const float inverse = fast_reciprocal(norm);
  return norm == 0.f ? 0.f : x * inverse;
}

// The bits of `warp_sum`, where four neighbouring lanes hold eight neighbouring terms each.
DEVICE float sum_as_warp(float (&terms)[8]) {
#pragma unroll
  for (float& term : terms) {
    term += shuffle_xor(term, 2);
    term += shuffle_xor(term, 1);
  }
  return ((terms[0] + terms[4]) + (terms[2] + terms[6])) + ((terms[1] + terms[5]) + (terms[3] + terms[7]));
}
