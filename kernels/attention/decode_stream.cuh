// Streams a block's tiles through a ring in shared memory: keys, their values, the next keys, and so on across chunks.
// From sm_90 on each warp moves one run of a tile as a bulk copy, if its rows are adjacent; otherwise the threads copy
// it.
#pragma once

#include "attention/decode_work.cuh"
#include "attention/tile.cuh"
#include "ptx/bulk.cuh"

namespace attention {

constexpr int kDecodeWarps = kTileRuns, kDecodeThreads = kDecodeWarps * kWarp;

template <class V>
constexpr bool kBulkCopies = NIBBLE_ARCH >= 90 && V::kLayout != Layout::TokenMajor;

// The cache rows from a tile's first on that hold something. With kFused, this step's are not among them yet. For a run
// that must not be read it is as if they had ended long before.
template <class V>
DEVICE int cached_rows(const Problem<V>& problem, const Cursor<V>& at, int tile, int run) {
  if (kIsPaged<V> && tile * V::kKeys + run * Tile<V>::kRunRows < problem.first_held(at.span)) return -V::kKeys;
  return (V::kFused ? at.span.start : at.span.length) - tile * V::kKeys;
}

// Those of them that lie in this run.
template <class V>
DEVICE int rows_in_run(const Problem<V>& problem, const Cursor<V>& at, int tile, int run) {
  return larger(smaller(cached_rows(problem, at, tile, run) - run * Tile<V>::kRunRows, Tile<V>::kRunRows), 0);
}

template <class V>
struct Stages {
  Tile<V> tiles[V::kStages];
  Barrier barriers[V::kStages];

  // The block must meet before the first request.
  DEVICE void open() {
#if NIBBLE_ARCH >= 90
    if (kBulkCopies<V> && threadIdx.x < V::kStages) barrier_init(barriers + threadIdx.x, kDecodeWarps), fence_async();
#endif
  }
};

template <class V>
class Stream {
  static constexpr int kRunRows = Tile<V>::kRunRows;

 public:
  static constexpr int kAtOnce = 1;

  // Fills the ring.
  DEVICE Stream(const Problem<V>& problem, const Schedule<V>& schedule, Stages<V>& stages, const Cursor<V>& start,
                int warp)
      : problem_(problem), schedule_(schedule), stages_(stages), ahead_(start), warp_(warp) {
    look_up_block();
#pragma unroll 1
    for (int stage = 0; stage < V::kStages; ++stage) release(false);
  }

  // Comes before the keys of a chunk's `tile` are taken. Here there is nothing to work out.
  DEVICE void locate(const Cursor<V>&, int, int, int) const {}

  // Refills the stage that was taken longest ago, with which the whole block must be done.
  DEVICE void release(bool) {
    if (!ahead_.done()) {
      start_copy(stages_.tiles[filled_]);
      if (values_) {
        if (++ahead_.tiles.begin == ahead_.tiles.end) ahead_.next_chunk(problem_, schedule_);
        look_up_block();
      }
      values_ = !values_;
    }
    if constexpr (!kBulkCopies<V>) commit_copies();
    if (++filled_ == V::kStages) filled_ = 0;
  }

  // Waits for the next tile, makes the block meet, and finds this run. Rows that the cache does not hold are junk.
  DEVICE void take(const Vector* (&first)[1], bool, int run) {
#if NIBBLE_ARCH >= 90
    if constexpr (kBulkCopies<V>) barrier_await(stages_.barriers + taken_, parity_);
#endif
    if constexpr (!kBulkCopies<V>) await_copies<V::kStages - 1>();
    sync_block();
    first[0] = stages_.tiles[taken_].row(0, run);
    if (++taken_ == V::kStages) taken_ = 0, parity_ ^= 1;
  }

 private:
  DEVICE void start_copy(Tile<V>& tile) {
    if constexpr (kBulkCopies<V>) {
#if NIBBLE_ARCH >= 90
      const int bytes = run_rows() * kRowBytes<V>;
      if (elect_one()) {
        Barrier* barrier = stages_.barriers + filled_;
        barrier_arrive_expecting(barrier, bytes);
        if (bytes) copy_bulk(&tile.runs[warp_], run(), bytes, barrier, streaming_policy());
      }
#endif
    } else if constexpr (kIsPaged<V>) {
      tile.request_run(warp_, run(), problem_.row_step(), run_rows(), threadIdx.x % kWarp);
    } else {
      const int rows = smaller(cached_rows(problem_, ahead_, ahead_.tiles.begin, 0), V::kKeys);
      tile.template request<kDecodeThreads>(contiguous_tile(), rows);
    }
  }

  // The warp's run of the next tile: its first row in the sequence, the rows to copy, and their address.
  DEVICE int run_begin() const { return ahead_.tiles.begin * V::kKeys + warp_ * kRunRows; }
  DEVICE int run_rows() const { return rows_in_run(problem_, ahead_, ahead_.tiles.begin, warp_); }
  DEVICE const u8* run() const {
    if constexpr (kIsPaged<V>) {
      return cache_row(problem_, values_, problem_.index_in(block_, ahead_.kv_head, run_begin()));
    } else {
      return contiguous_tile() + warp_ * kRunRows * kRowBytes<V>;
    }
  }
  DEVICE const u8* contiguous_tile() const {
    return cache_row(problem_, values_, problem_.row_index(ahead_.sequence, ahead_.kv_head, 0)) +
           i64(ahead_.tiles.begin) * V::kKeys * kRowBytes<V>;
  }

  // One request ahead of its use, so that nothing waits for the table.
  DEVICE void look_up_block() {
    if constexpr (kIsPaged<V>)
      block_ = !ahead_.done() && run_rows() ? problem_.block_of(ahead_.sequence, run_begin()) : 0;
  }

  const Problem<V>& problem_;
  const Schedule<V>& schedule_;
  Stages<V>& stages_;
  // The tile to request next. This cursor runs ahead of the one that the block computes with.
  Cursor<V> ahead_;
  bool values_ = false;
  int block_ = 0, warp_, filled_ = 0, taken_ = 0;
  u32 parity_ = 0;
};

}  // namespace attention
