// Normalises heads of WIDTH elements. A token's heads lie side by side. A warp takes a head, or with VECTORS four lanes
// do, in the same order; then T has 16 bits, WIDTH is a multiple of 32, and all rows are aligned to 16 bytes.
// With GATED this is GatedRMSNorm, and otherwise LpNormalization of order POWER.
#include "hybrid/formulas.cuh"

using T = ELEMENT;

constexpr int kThreads = 128;
constexpr int kLanes = VECTORS ? 4 : kWarp, kOwn = kWarp / kLanes;  // a lane's part of each 32 elements
constexpr int kBatch = 4;                                           // loads that a lane has in flight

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

using Piece = Pack<T, kOwn>;

struct Batch {
  Piece x[kBatch], gate[kBatch];
};

template <int kTerms>
DEVICE float sum_over_head(float (&terms)[kTerms]) {
  if constexpr (kTerms == 1) {
    return warp_sum(terms[0]);
  } else {
    return sum_as_warp(terms);
  }
}

NIBBLE_KERNEL(kThreads, 8) {
  release_next();
  const i64 index = i64(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  const int own = threadIdx.x % kLanes * kOwn, width = index < p.count ? WIDTH : 0;
  const i64 token = u32(index) / p.heads, head = u32(index) % p.heads;
  await_previous();

  const auto load = [&](int first) {
    Batch batch = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int at = first + i * kWarp + own;
      if (at >= width) continue;
      batch.x[i] = *reinterpret_cast<const Piece*>(p.in + token * p.in_stride + head * WIDTH + at);
      if (GATED) batch.gate[i] = *reinterpret_cast<const Piece*>(p.gate + token * p.gate_stride + head * WIDTH + at);
    }
    return batch;
  };
  Batch batch;
  float sums[kOwn] = {};
  for (int first = 0; first < WIDTH; first += kBatch * kWarp) {
    batch = load(first);
#pragma unroll
    for (int i = 0; i < kBatch * kOwn; ++i) {
      const float x = to_float(batch.x[i / kOwn].at[i % kOwn]);
      sums[i % kOwn] = POWER == 2 ? fmaf(x, x, sums[i % kOwn]) : sums[i % kOwn] + fabsf(x);
    }
  }
  const float sum = sum_over_head(sums);
  const float norm = GATED ? sqrtf(sum / WIDTH + p.epsilon) : POWER == 2 ? sqrtf(sum) : sum;
  for (int first = 0; first < WIDTH; first += kBatch * kWarp) {
    if (WIDTH > kBatch * kWarp) batch = load(first);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int at = first + i * kWarp + own;
      if (at >= width) break;
      const Piece gain = GATED ? *reinterpret_cast<const Piece*>(p.gain + at) : Piece{};
      Piece result;
#pragma unroll
      for (int e = 0; e < kOwn; ++e) {
        const float y = over_norm(to_float(batch.x[i].at[e]), norm);
        result.at[e] = from_float<T>(GATED ? y * to_float(gain.at[e]) * silu(to_float(batch.gate[i].at[e])) : y);
      }
      *reinterpret_cast<Piece*>(p.out + index * WIDTH + at) = result;
    }
  }
}
