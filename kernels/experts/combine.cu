// Adds up each token's rows of the down projection (group.cuh), by their shares. A thread takes 8 outputs of a token.
//
// Parameters: ELEMENT; SLOTS, the experts of a token. `rows` and `shares` are read before the wait.
#include "common/chunk.cuh"
#include "experts/mix.cuh"

using T = ELEMENT;

struct Params {
  const T* outputs;  // [pairs, stride]; the stride is a multiple of 8
  const int* rows;
  const float* shares;
  const T* residual;  // or null
  i64 stride, residual_stride;
  int width;
  T* y;
};

constexpr int kThreads = 128;

NIBBLE_KERNEL(kThreads, 4) {
  const int token = blockIdx.x, first = (blockIdx.y * kThreads + threadIdx.x) * kChunk;
  const TokenPairs<SLOTS> pairs(p.rows, p.shares, token);
  await_previous();
  // Only now, so that the next launch finds every multiprocessor alike and spreads evenly over them.
  release_next();
  if (first >= p.width) return;

  const int count = smaller(kChunk, p.width - first);
  Chunk<T> outputs[SLOTS], y = {};
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot)
    outputs[slot] = *reinterpret_cast<const Chunk<T>*>(p.outputs + pairs.rows[slot] * p.stride + first);
  if (p.residual) y = load_chunk(p.residual + token * p.residual_stride + first, 1, count);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    Mix<T> mix;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) mix.add(pairs.shares[slot], outputs[slot].at[i]);
    y.at[i] = mix.result(p.residual, y.at[i]);
  }
  store_chunk(p.y + i64(token) * p.width + first, 1, count, y);
}
