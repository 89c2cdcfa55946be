// LinearAttentionGate. A thread takes one head of one token.
#include "hybrid/formulas.cuh"

using T = ELEMENT;

constexpr int kThreads = 128;

struct Params {
  T* decay;
  T* beta;  // or null
  const T* a;
  i64 a_stride;
  const T* b;
  i64 b_stride;
  const float* bias;
  const float* rate;
  i64 count, heads;
};

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= p.count) return;
  const i64 token = index / p.heads, head = index % p.heads;
  p.decay[index] = from_float<T>(log_decay(to_float(p.a[token * p.a_stride + head]), p.bias[head], p.rate[head]));
  if (p.beta) p.beta[index] = from_float<T>(sigmoid(to_float(p.b[token * p.b_stride + head])));
}
