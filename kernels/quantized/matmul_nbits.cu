// MatMulNBits on ONNX's own layout, for the forms that the packed kernels do not take: T may be fp32, zero points
// may be floats (FLOAT_ZERO_POINTS), and `g_idx` may pick each column's block (GROUPS).
//
// A warp computes TILE tokens by TILE outputs in fp32. Lane l sums chunks l, l + 32, ... of eight k in ascending
// order, and the lanes' sums are added in a fixed tree, so a token's bits depend on K alone.
#include "common/chunk.cuh"
#include "common/fault.cuh"
#include "quantized/codes.cuh"

using T = ELEMENT;

constexpr int kWarps = 4;

struct Params {
  T* out;
  const T* in;
  const u8* codes;  // aligned to BITS bytes
  const T* scales;
  const void* zero_points;  // or null
  const i32* groups;
  const T* bias;  // or null
  i64 tokens, in_stride;
  int k, n, blocks, block_shift;
#if GROUPS
  Checker checker;
#endif
};

#if BITS == 2
using ChunkCodes = u16;
#elif BITS == 4
using ChunkCodes = u32;
#else
using ChunkCodes = u64;
#endif

struct Quantization {
  float scale, zero_point;
};

DEVICE Quantization quantization(const Params& p, i64 output, int block) {
  const i64 index = output * p.blocks + block;
  float zero_point = 1 << (BITS - 1);
  if (FLOAT_ZERO_POINTS) {
    zero_point = to_float(static_cast<const T*>(p.zero_points)[index]);
  } else if (p.zero_points) {
    zero_point = code_at<BITS>(static_cast<const u8*>(p.zero_points) + output * ceil_div(p.blocks, 8 / BITS), block);
  }
  return {to_float(p.scales[index]), zero_point};
}

// The weights of one output for the eight k from `first`, of which `count` exist.
DEVICE void load_weights(float (&weights)[kChunk], const Params& p, i64 output, int first, int count) {
  const i64 row = output * (i64(p.blocks) << p.block_shift);
  const ChunkCodes codes = reinterpret_cast<const ChunkCodes*>(p.codes)[u64(row + first) / kChunk];
  Quantization q = quantization(p, output, first >> p.block_shift);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
#if GROUPS
    const int block = p.groups[first + smaller(i, count - 1)];
    if (block >= 0 && block < p.blocks) {
      q = quantization(p, output, block);
    } else {
      p.checker.raise(block, p.blocks);
    }
#endif
    weights[i] = (float(u32(codes >> (i * BITS)) & ((1 << BITS) - 1)) - q.zero_point) * q.scale;
  }
}

NIBBLE_KERNEL(kWarps* kWarp, 1) {
  release_next();
  await_previous();
  const int lane = threadIdx.x % kWarp;
  const u32 blocks_across = ceil_div(p.n, kWarps * TILE);
  const i64 first_token = i64(blockIdx.x / blocks_across) * TILE;
  const int first_output = (blockIdx.x % blocks_across * kWarps + threadIdx.x / kWarp) * TILE;
  if (first_output >= p.n) return;

  // Beyond an edge the last token or output is computed again, and not stored.
  float sums[TILE][TILE] = {};
  for (int first = lane * kChunk; first < p.k; first += kWarp * kChunk) {
    const int count = smaller(kChunk, p.k - first);
    float weights[TILE][kChunk];
#pragma unroll
    for (int o = 0; o < TILE; ++o) load_weights(weights[o], p, smaller(first_output + o, p.n - 1), first, count);
#pragma unroll
    for (int t = 0; t < TILE; ++t) {
      const Chunk<T> x = load_chunk(p.in + smaller(first_token + t, p.tokens - 1) * p.in_stride + first, 1, count);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
#pragma unroll
        for (int o = 0; o < TILE; ++o) {
          if (i < count) sums[t][o] = fmaf(to_float(x.at[i]), weights[o][i], sums[t][o]);
        }
      }
    }
  }

#pragma unroll
  for (int t = 0; t < TILE; ++t) {
#pragma unroll
    for (int o = 0; o < TILE; ++o) {
      const i64 token = first_token + t;
      const int output = first_output + o;
      if (token >= p.tokens || output >= p.n) continue;
      const float sum = warp_sum(sums[t][o]);
      if (lane == 0) p.out[token * p.n + output] = from_float<T>(p.bias ? sum + to_float(p.bias[output]) : sum);
    }
  }
}
