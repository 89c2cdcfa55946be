// What the attention kernels are told about one node. Parameters: ELEMENT; HEAD, the head size, a multiple of 8.
#pragma once

#include "attention/span.cuh"
#include "common/fault.cuh"
#include "common/pairs.cuh"

using T = ELEMENT;
constexpr int kHead = HEAD;

struct Problem {
  T* keys;  // both [batch, KV heads, cache rows, head size]
  T* values;
  const Span* spans;
  const Fault* fault;
  int batch, tokens, kv_heads, group, cache_rows;
  int window;  // keys that a query sees, its own included

  DEVICE int heads() const { return kv_heads * group; }
  DEVICE i64 cache_offset(int sequence, int kv_head) const {
    return (i64(sequence) * kv_heads + kv_head) * cache_rows * kHead;
  }
};

// Q, K and V as the node receives them: a row for each token, aligned to 16 bytes.
struct Projections {
  const T* q;
  const T* k;
  const T* v;
  i64 q_stride, k_stride, v_stride;
};

// What the norms and the rotation of a head need.
struct HeadConstants {
  const T* cos;  // both [positions, ROTARY / 2]
  const T* sin;
  const i64* positions;  // [batch, tokens], or null to count from the span's start
  const T* q_gain;
  const T* k_gain;
  float epsilon;
  int positions_stride;  // of gated attention, which has three rows of positions
};
