// combine.cu and the RMS norm of its result in one launch, with the bits of the two. A block takes a token.
//
// Parameters: those of combine.cu. T has 16 bits, and the width and all rows are multiples of 16 bytes.
#include "experts/mix.cuh"
#include "norm/row.cuh"

using T = ELEMENT;

struct Params {
  const T* outputs;  // [pairs, stride]
  const int* rows;
  const float* shares;
  const T* residual;  // or null
  i64 stride, residual_stride;
  int width;
  T* y;
  const Vector* gain;
  Vector* normalized;  // [tokens, width]
  float inverse_width, epsilon;
};

NIBBLE_SHARED_BYTES(sizeof(BlockOfRow));

NIBBLE_KERNEL(kMostRowThreads, 2) {
  const int token = blockIdx.x;
  const TokenPairs<SLOTS> pairs(p.rows, p.shares, token);
  const auto mixed = [&](int at) {
    Vector outputs[SLOTS];
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot)
      outputs[slot] = *reinterpret_cast<const Vector*>(p.outputs + pairs.rows[slot] * p.stride + at);
    const Vector residual =
        p.residual ? *reinterpret_cast<const Vector*>(p.residual + token * p.residual_stride + at) : Vector{};
    Chunk y;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const auto element = [&](const Vector& vector) { return T{u16(vector.word[i / 2] >> i % 2 * 16)}; };
      Mix<T> mix;
#pragma unroll
      for (int slot = 0; slot < SLOTS; ++slot) mix.add(pairs.shares[slot], element(outputs[slot]));
      y.at[i] = to_float(mix.result(p.residual, element(residual)));
    }
    return y;
  };
  const i64 row = i64(token) * p.width;
  normalize_row(
      p.width, p.inverse_width, p.epsilon, mixed, [&](int at) { return Chunk::of<T>(p.gain[at / kChunk]); },
      [&](int at, const Chunk& y, const Chunk& normalized) {
        *reinterpret_cast<Vector*>(p.y + row + at) = y.packed<T>();
        p.normalized[(row + at) / kChunk] = normalized.packed<T>();
      });
}
