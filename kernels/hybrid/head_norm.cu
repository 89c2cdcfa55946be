// Normalises heads of WIDTH elements, one warp a head. A token's heads lie side by side.
// With GATED this is GatedRMSNorm, and otherwise LpNormalization of order POWER.
#include "hybrid/formulas.cuh"

using T = ELEMENT;

constexpr int kThreads = 128;
constexpr int kBatch = 4;  // loads that a lane has in flight

struct Params {
  T* out;
  const T* in;
  i64 in_stride;  // between tokens
  const T* gate;
  i64 gate_stride;
  const T* gain;
  int count, heads;  // heads in all, and of a token
  float epsilon;
};

struct Batch {
  float x[kBatch], gain[kBatch], gate[kBatch];
};

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  const i64 index = i64(blockIdx.x) * (kThreads / kWarp) + threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const i64 token = u32(index) / p.heads, head = u32(index) % p.heads;
  await_previous();
  if (index >= p.count) return;

  const auto load = [&](int first) {
    Batch batch = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int at = first + i * kWarp + lane;
      if (at >= WIDTH) continue;
      batch.x[i] = to_float(p.in[token * p.in_stride + head * WIDTH + at]);
      if (!GATED) continue;
      batch.gain[i] = to_float(p.gain[at]);
      batch.gate[i] = to_float(p.gate[token * p.gate_stride + head * WIDTH + at]);
    }
    return batch;
  };
  Batch batch;
  float sum = 0.f;
  for (int first = 0; first < WIDTH; first += kBatch * kWarp) {
    batch = load(first);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sum = POWER == 2 ? fmaf(batch.x[i], batch.x[i], sum) : sum + fabsf(batch.x[i]);
  }
  sum = warp_sum(sum);
  const float norm = GATED ? sqrtf(sum / WIDTH + p.epsilon) : POWER == 2 ? sqrtf(sum) : sum;
  for (int first = 0; first < WIDTH; first += kBatch * kWarp) {
    if (WIDTH > kBatch * kWarp) batch = load(first);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int at = first + i * kWarp + lane;
      const float y = over_norm(batch.x[i], norm);
      if (at < WIDTH) p.out[index * WIDTH + at] = from_float<T>(GATED ? y * batch.gain[i] * silu(batch.gate[i]) : y);
    }
  }
}
