// How the tree product's roots are stored. With FACTORS, they are rounded once more.
#pragma once

#include "common/chunk.cuh"
#include "dense/result.cuh"
#include "tree/leaf.cuh"

struct Output : Result<bf16> {
  // Stores the roots of eight neighbouring columns, as far as they exist.
  DEVICE void store(Corner at, Vector roots) const {
    const int count = smaller(kChunk, columns - at.column);
    if (at.row >= rows || count <= 0) return;
    // Adding +0 turns -0 into +0, so the sign of a zero depends neither on padding nor on the instruction.
#pragma unroll
    for (int i = 0; i < 4; ++i) roots.word[i] = add_pairs(roots.word[i], 0);
    Chunk<bf16> chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      chunk.at[i] = {u16(roots.word[i / 2] >> i % 2 * 16)};
      if (FACTORS && i < count) chunk.at[i] = finish(to_float(chunk.at[i]), at.row, at.column + i);
    }
    bf16* first = address(at);
    if (!FACTORS && Chunk<bf16>::fits(first, 1, count)) {
      *reinterpret_cast<Vector*>(first) = roots;
    } else {
      store_chunk(first, 1, count, chunk);
    }
  }

  // Stores a warp's 16 x 32 roots: four fragments of `mma` side by side, each as two pairs. The four lanes that share a
  // row first trade pairs, so that each holds that row of one whole fragment.
  DEVICE void store_fragments(Corner at, const u32* pairs) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vector roots = {{pairs[half], pairs[2 + half], pairs[4 + half], pairs[6 + half]}};
#pragma unroll
      for (int trade = 0; trade < 4; ++trade) {
        const int distance = 1 + trade / 2, low = trade % 2 * (3 - distance), high = low + distance;
        const bool upper = lane & distance;
        const u32 traded = shuffle_xor(upper ? roots.word[low] : roots.word[high], distance);
        roots.word[low] = upper ? traded : roots.word[low];
        roots.word[high] = upper ? roots.word[high] : traded;
      }
      store({at.batch, at.row + 8 * half + lane / 4, at.column + lane % 4 * kChunk}, roots);
    }
  }
};
