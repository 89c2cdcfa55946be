// How the blocks that share a query tile's keys combine their results: the last to finish merges all chunks, in their
// order.
#pragma once

#include "attention/decode_work.cuh"
#include "ptx/predicated.cuh"

namespace attention {

// One column's result for one chunk.
template <class V>
struct Partial {
  Float4 values[V::kHead / 4];
  float maximum, total, padding[2];
};

// kOneByOne rescales the sums for each chunk, as the prefill kernels do. Otherwise the chunks that are loaded together
// share a maximum, which takes a quarter fewer instructions.
template <class V, bool kOneByOne = true>
struct Merging {
  // The pairs of channels that a thread takes. Each turn of a thread costs a trip to L2, so a large tile gets wide
  // turns.
  static constexpr int kPairs = V::kColumns * V::kHead > 1024 ? 4 : 1, kColumnThreads = V::kHead / 2 / kPairs;
  // Chunks whose loads are in flight together. With 17, the 33 of four KV heads on 132 multiprocessors take two rounds.
  // Absent ones cost as many instructions, so in a phase a few chunks have a short round.
  static constexpr int kManyChunks = kPairs == 1 ? 17 : 8, kFewChunks = 4;

  Partial<V>* partials;  // [merge][chunk][column]
  u32* arrivals;         // by merge

  DEVICE Partial<V>* partial(const Schedule<V>& schedule, const Cursor<V>& at, int chunk, int column) const {
    return partials + (i64(at.merge()) * schedule.merge_spacing + chunk) * V::kColumns + column;
  }

  // Counts the block's chunk in. If it was the query tile's last, calls `store` with the offset and the values of every
  // pair of output channels. `is_last` is in shared memory.
  template <class Store>
  DEVICE void arrive(const Problem<V>& problem, const Schedule<V>& schedule, const Scoring<V>& scoring,
                     const Cursor<V>& at, u32& is_last, Store store) const {
    sync_block();
    if (threadIdx.x == 0) is_last = take_ticket(arrivals + at.merge(), at.chunks - 1) == u32(at.chunks - 1);
    sync_block();
    if (!is_last) return;
    if constexpr (V::kIsPhase) {
      if (at.chunks <= kFewChunks) return merge_all<kFewChunks>(problem, schedule, scoring, at, store);
    }
    merge_all<kManyChunks>(problem, schedule, scoring, at, store);
  }

  template <int kAtOnce, class Store>
  DEVICE void merge_all(const Problem<V>& problem, const Schedule<V>& schedule, const Scoring<V>& scoring,
                        const Cursor<V>& at, Store store) const {
    for (int i = threadIdx.x; i < columns_of(problem, at) * kColumnThreads; i += block_threads()) {
      const int index = i / kColumnThreads, first_pair = i % kColumnThreads;
      const Partial<V>* chunks = partial(schedule, at, 0, index);
      float maximum = kNoMaximum, total = 0;
      Float2 sums[kPairs] = {};
#pragma unroll 1
      for (int left = at.chunks; left > 0; left -= kAtOnce, chunks += kAtOnce * V::kColumns) {
        Float2 states[kAtOnce], values[kAtOnce][kPairs];
        // Absent chunks merge as values that change no bit. A branch around them would make the compiler move each
        // load down to its use.
#pragma unroll
        for (int c = 0; c < kAtOnce; ++c) {
          const Partial<V>* chunk = chunks + c * V::kColumns;
          const Float2* pairs = reinterpret_cast<const Float2*>(chunk->values) + first_pair;
          states[c] = load_if(c < left, reinterpret_cast<const Float2*>(&chunk->maximum), {masked(), 0.f});
#pragma unroll
          for (int j = 0; j < kPairs; ++j) values[c][j] = load_if(c < left, pairs + j * kColumnThreads, {-0.f, -0.f});
        }
        constexpr int kSharing = kOneByOne ? 1 : kAtOnce;
#pragma unroll
        for (int first = 0; first < kAtOnce; first += kSharing) {
          float best = states[first].x;
#pragma unroll
          for (int c = first + 1; c < first + kSharing; ++c) best = fmaxf(best, states[c].x);
          Merge merge(maximum, best);
#pragma unroll
          for (int c = first; c < first + kSharing; ++c, merge.earlier = 1) {
            merge.later = fast_exp2(states[c].x - maximum);
            total = merge(total, states[c].y);
#pragma unroll
            for (int j = 0; j < kPairs; ++j)
              sums[j] = {merge(sums[j].x, values[c][j].x), merge(sums[j].y, values[c][j].y)};
          }
        }
      }
      const Column<V> column(problem, at, index);
      const float normalizer = scoring.normalizer(maximum, total, column.head);
#pragma unroll
      for (int j = 0; j < kPairs; ++j)
        store(column.offset(problem, at) + 2 * (first_pair + j * kColumnThreads), sums[j].x * normalizer,
              sums[j].y * normalizer);
    }
  }
};

}  // namespace attention
