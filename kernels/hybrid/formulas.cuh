// What the recurrence shares with the kernels that it can absorb, so that fusion changes no bits.
#pragma once

#include "common/activation.cuh"
#include "common/pack.cuh"

template <class V>
struct Rows {
  const V* first;
  i64 stride;  // between tokens

  DEVICE const V* address(i64 token, int index) const { return first + token * stride + index; }
  DEVICE V at(i64 token, int index) const { return *address(token, index); }
};

DEVICE float silu(float x) { return x * sigmoid(x); }

// The logarithm of a head's decay. `rate` is negative.
DEVICE float log_decay(float x, float bias, float rate) { return rate * softplus(x + bias); }

// An element of a vector, over that vector's norm. A vector of zeros stays one.
DEVICE float over_norm(float x, float norm) {
  const float inverse = fast_reciprocal(norm);
  return norm == 0.f ? 0.f : x * inverse;
}

// How queries and keys get unit length: with GatedDeltaNet's epsilon; rounded as by LpNormalization and Mul; or as by
// ReduceSumSquare, Sqrt and Div.
enum class Unit { None, Epsilon, Rounded, Divided };

// An element of a query or key whose squares add up to `squares`.
template <Unit kHow, class V>
DEVICE float unit_element(float x, float squares, float factor) {
  if (kHow == Unit::Epsilon) return x * fast_rsqrt(squares + 1e-12f);
  if (kHow == Unit::Divided) return rounded<V>(x / rounded<V>(sqrtf(rounded<V>(squares))));
  return kHow == Unit::Rounded ? rounded<V>(rounded<V>(over_norm(x, sqrtf(squares))) * factor) : x;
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
