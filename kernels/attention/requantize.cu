// Keeps ONNX Runtime's quantised cache in step with a float copy, which lasts for one step and which attention reads.
// With `appends`, the step's rows, which a prepare kernel has put into the copy, are encoded into the cache. Then every
// row that attention may touch, the new ones too, becomes code x scale in the copy. After a fault it writes nothing.
//
// Parameters: those of variant.cuh for the cache.
// blockIdx.x is one KV head of every n-th sequence, and blockIdx.z picks keys or values. A thread keeps to eight
// channels.
#include "attention/long_sequences.cuh"
#include "attention/variant.cuh"
#include "common/chunk.cuh"

constexpr Code kCode = Variant::kCode;
constexpr int kBits = kCodeBits<kCode>;

// Eight codes, low bits first.
struct alignas(kBits) Codes {
  u32 words[kBits / 4];
};

struct Params {
  Problem<Variant> problem;  // its keys and values are the copy
  Codes* caches[2];
  CacheScales scales;
  int appends;
  int tile_keys;
  int least_tokens;  // sequences with fewer do not read the copy
};

constexpr int kThreads = 256, kChunks = kHead / kChunk, kRows = kThreads / kChunks, kAtOnce = 4;

DEVICE void requantize(const Params& p, int sequence, int head) {
  const Problem<Variant>& problem = p.problem;
  const auto span = problem.spans[sequence];
  const int chunk = threadIdx.x % kChunks;
  Codes* cache = p.caches[blockIdx.z];
  Chunk<T>* copy = reinterpret_cast<Chunk<T>*>(blockIdx.z ? problem.values : problem.keys);
  float scales[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) scales[i] = p.scales.of(blockIdx.z, head * kHead + chunk * kChunk + i);

  const auto place = [&](int row) { return problem.row_index(sequence, head, row) * kChunks + chunk; };
  const auto expand = [&](int row, const Codes& codes) {
    Chunk<T> floats;
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) {
      const Float2 pair = decode_pair<kCode>(codes.words[i * kBits / 32], i * kBits % 32 / (2 * kBits));
      floats.at[i] = from_float<T>(pair.x * scales[i]), floats.at[i + 1] = from_float<T>(pair.y * scales[i + 1]);
    }
    copy[place(row)] = floats;
  };
  const int own = blockIdx.y * kRows + threadIdx.x / kChunks, stride = gridDim.y * kRows;
  const int first_new = p.appends ? smaller(span.start, span.length) : span.length;
  const int first_tile = larger(span.start + 1 - problem.window, 0) / p.tile_keys;
  const int first_seen = larger(first_tile * p.tile_keys, problem.first_held(span));

  for (int row = first_new + own; row < span.length; row += stride) {
    const Chunk<T> floats = copy[place(row)];
    Codes codes = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      codes.words[i * kBits / 32] |= encode<kCode>(to_float(floats.at[i]), scales[i]) << (i * kBits % 32);
    cache[place(row)] = codes;
    expand(row, codes);
  }
  for (int first = first_seen + own; first < first_new; first += kAtOnce * stride) {
    Codes codes[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) codes[i] = cache[place(smaller(first + i * stride, first_new - 1))];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (first + i * stride < first_new) expand(first + i * stride, codes[i]);
  }
}

NIBBLE_KERNEL(kThreads, 4) {
  release_next();
  await_previous();
  if (p.problem.fault->raised) return;
  each_long_sequence(p.problem, p.least_tokens, [&](int sequence) {
    if (threadIdx.x < kRows * kChunks) requantize(p, sequence, blockIdx.x % p.problem.kv_heads);
  });
}
