// Streams a block's tiles, keys and values in turn, through a ring of STAGES. From sm_90 on each warp moves one run of
// a tile as a bulk copy; before, the threads copy it.
#pragma once

#include "attention/decode_work.cuh"
#include "attention/tile.cuh"
#include "ptx/bulk.cuh"

constexpr int kWarps = kRuns, kThreads = kWarps * kWarp, kStages = STAGES;

// The cache rows from a tile's first on that hold something. With FUSED, this step's is not among them yet.
DEVICE int cached_rows(const Cursor& at, int tile) { return at.span.length - kFused - tile * kKeys; }

struct Stages {
  Tile tiles[kStages];
  Barrier barriers[4];
  static_assert(kStages <= 4, "the host counts on this size");

  // The block must meet before the first request.
  DEVICE void open() {
#if NIBBLE_ARCH >= 90
    if (threadIdx.x < kStages) barrier_init(barriers + threadIdx.x, kWarps), fence_async();
#endif
  }
};

class Stream {
 public:
  // Fills the ring.
  DEVICE Stream(const Problem& problem, const Schedule& schedule, Stages& stages, const Cursor& start, int warp)
      : problem_(problem), schedule_(schedule), stages_(stages), ahead_{start}, warp_(warp) {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) request();
  }

  // Refills the stage that was taken longest ago, with which the whole block must be done.
  DEVICE void request() {
    if (!ahead_.at.done()) {
      Tile& tile = stages_.tiles[filled_];
#if NIBBLE_ARCH >= 90
      const int bytes = run_bytes(ahead_);
      if (elect_one()) {
        Barrier* barrier = stages_.barriers + filled_;
        barrier_arrive_expecting(barrier, bytes);
        if (bytes) copy_bulk(&tile.runs[warp_], run_of(ahead_), bytes, barrier, streaming_policy());
      }
#else
      tile.request<kThreads>(ahead_.tile(problem_), smaller(ahead_.rows(), kKeys));
#endif
      ahead_.advance(problem_, schedule_);
    }
    if (NIBBLE_ARCH < 90) commit_copies();
    if (++filled_ == kStages) filled_ = 0;
  }

  // Waits for the next tile and makes the block meet. Rows that the cache does not hold are junk.
  DEVICE const Tile& take() {
#if NIBBLE_ARCH >= 90
    barrier_await(stages_.barriers + taken_, parity_);
#else
    await_copies<kStages - 1>();
#endif
    sync_block();
    const Tile& tile = stages_.tiles[taken_];
    if (++taken_ == kStages) taken_ = 0, parity_ ^= 1;
    return tile;
  }

 private:
  struct Position {
    Cursor at;
    bool values = false;

    DEVICE int rows() const { return cached_rows(at, at.tiles.begin); }
    DEVICE const T* tile(const Problem& problem) const {
      const T* cache = (values ? problem.values : problem.keys) + problem.cache_offset(at.sequence, at.kv_head);
      return cache + i64(at.tiles.begin) * kKeys * kHead;
    }
    DEVICE void advance(const Problem& problem, const Schedule& schedule) {
      if (values && ++at.tiles.begin == at.tiles.end) at.next_chunk(problem, schedule);
      values = !values;
    }
  };

  DEVICE const T* run_of(const Position& position) const { return position.tile(problem_) + warp_ * kRunRows * kHead; }
  DEVICE int run_bytes(const Position& position) const {
    return larger(smaller(position.rows() - warp_ * kRunRows, kRunRows), 0) * kHead * sizeof(T);
  }

  const Problem& problem_;
  const Schedule& schedule_;
  Stages& stages_;
  Position ahead_;
  int warp_, filled_ = 0, taken_ = 0;
  u32 parity_ = 0;
};
