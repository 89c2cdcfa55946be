// reduce.cu and the RMS norm of its result in one launch, with the bits of the two. A block takes a token, or
// on Hopper perhaps a cluster does.
//
// Parameters: those of layout.cuh; GATE, RESIDUAL and ODD_WIDTH (epilogue.cuh); SLICES; CLUSTER. The width is a
// multiple of 8.
#include "linear/epilogue.cuh"
#include "norm/row.cuh"

#if CLUSTER > 1
#include "norm/row_cluster.cuh"
using Warps = ClusterOfRow;
#else
using Warps = BlockOfRow;
#endif

static_assert(GATE == kNoGate && !ODD_WIDTH);

struct Params {
  const Float4* partials;  // [slice][token][packed row / 4]
  Epilogue<GATE, RESIDUAL, ODD_WIDTH> out;
  int tiles;
  const Vector* gain;
  Vector* normalized;  // [tokens, width]
  float inverse_width, epsilon;
};

// The 8 outputs from `at` on. All loads come first, so that they are under way together.
DEVICE Chunk finished(const Params& p, int token, int at) {
  Float4 parts[SLICES][2];
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    const Float4* from = p.partials + ((i64(slice) * p.out.tokens + token) * p.tiles * kTileRows + at) / 4;
    parts[slice][0] = from[0], parts[slice][1] = from[1];
  }
  const auto chunk_of = [&](const u32* pairs) { return *reinterpret_cast<const Vector*>(pairs + at / 2); };
  const Vector residual = RESIDUAL ? chunk_of(p.out.residual + token * p.out.residual_stride) : Vector{};
  const Vector bias = p.out.bias ? chunk_of(p.out.bias) : Vector{};
  Vector outputs;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    Float2 total = {0, 0};
#pragma unroll
    for (const auto& part : parts)
      total = {total.x + part[pair / 2].at[pair % 2 * 2], total.y + part[pair / 2].at[pair % 2 * 2 + 1]};
    outputs.word[pair] = p.out.finish(total, {bias.word[pair], residual.word[pair]});
  }
  return Chunk::of<T>(outputs);
}

NIBBLE_SHARED_BYTES(sizeof(Warps));

NIBBLE_KERNEL(kMostRowThreads, 2) {
  const int token = Warps::row();
  const i64 row = i64(token) * p.out.width;
  normalize_row<Warps>(
      p.out.width, p.inverse_width, p.epsilon, [&](int at) { return finished(p, token, at); },
      [&](int at) { return Chunk::of<T>(p.gain[at / kChunk]); },
      [&](int at, const Chunk& outputs, const Chunk& normalized) {
        *reinterpret_cast<Vector*>(p.out.y + row + at) = outputs.packed<T>();
        p.normalized[(row + at) / kChunk] = normalized.packed<T>();
      });
}
