// Rounds x to int8, with a scale for each unit of a token, in the orders that weights.cuh describes. A block takes a
// token, and a thread 16 inputs at a time. Rows of x are aligned to 16 bytes and padded with zeros to a multiple of
// that.
//
// Parameters: ELEMENT; NORM, whether an RMS norm comes first. That needs K to be a multiple of 8, and shared memory for
// a row behind the `Squares`.
#include "int8/scales.cuh"
#include "norm/row.cuh"

using T = ELEMENT;

struct Params {
  const Vector* x;
  i64 x_stride;   // in vectors
  Vector* codes;  // [tokens, units, 128 bytes]
  float* scales;  // [units, padded_tokens]
  int k, padded_tokens;
  const Vector* gain;
  float inverse_width, epsilon;
};

constexpr int kUnitThreads = kUnitInputs / 16;

// Four codes: inputs 2 t and 2 t + 1 of both chunks.
DEVICE u32 codes_of(const Chunk (&chunks)[2], int t, float inverse) {
  // Added to 1.5 x 2^23, a number is rounded to an integer, whose two's complement is then the low byte.
  const auto code = [&](int i) { return bits_of(fmaf(chunks[i / 2].at[2 * t + i % 2], inverse, 0x1.8p23f)); };
  return pick_bytes(pick_bytes(code(0), code(1), 0x40), pick_bytes(code(2), code(3), 0x40), 0x5410);
}

DEVICE void quantize(const Params& p, const Vector* row, int token) {
  const int groups = ceil_div(p.k, kUnitInputs) * kUnitThreads;
  const int place = token / 16 * 16 + token % 8 / 2 * 4 + token % 16 / 8 * 2 + token % 2;
  for (int first = 0; first < groups; first += blockDim.x) {
    const int group = first + threadIdx.x;
    Chunk chunks[2];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      chunks[i] = Chunk::of<T>((2 * group + i) * kChunk < p.k ? row[2 * group + i] : Vector{});
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) largest = larger_magnitude(largest, chunks[i / kChunk].at[i % kChunk]);
#pragma unroll
    for (int distance = 1; distance < kUnitThreads; distance *= 2)
      largest = larger_magnitude(largest, shuffle_xor(largest, distance));
    if (group >= groups) continue;
    const float inverse = inverse_for(largest);
    Vector codes;
#pragma unroll
    for (int t = 0; t < 4; ++t) codes.word[t] = codes_of(chunks, t, inverse);
    p.codes[i64(token) * groups + group] = codes;
    if (group % kUnitThreads == 0) p.scales[i64(group / kUnitThreads) * p.padded_tokens + place] = scale_for(largest);
  }
}

NIBBLE_KERNEL(kMostRowThreads, 4) {
  const Vector* x = p.x + blockIdx.x * p.x_stride;
  if constexpr (NORM) {
    Vector* row = reinterpret_cast<Vector*>(shared_memory() + sizeof(Squares));
    normalize_row(
        p.k, p.inverse_width, p.epsilon, [&](int at) { return Chunk::of<T>(x[at / kChunk]); },
        [&](int at) { return Chunk::of<T>(p.gain[at / kChunk]); },
        [&](int at, const Chunk&, const Chunk& normalized) { row[at / kChunk] = normalized.packed<T>(); });
    sync_block();
    x = row;
  } else {
    await_previous();
    release_next();
  }
  quantize(p, x, blockIdx.x);
}
