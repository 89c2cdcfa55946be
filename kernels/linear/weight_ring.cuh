// A warp's private ring of weight stages in shared memory, and the order in which the GEMV walks its weights.
//
// Parameters: DEPTH (stages), STAGE_UNITS, PREFETCH. With PREFETCH a stage is requested as soon as its slot is free;
// without, when it is needed. From sm_90 on a stage is one bulk copy; before, the lanes copy it.
#pragma once

#include "linear/layout.cuh"
#include "ptx/bulk.cuh"
#include "ptx/copy.cuh"

constexpr bool kPrefetch = PREFETCH;
constexpr int kDepth = DEPTH, kStageUnits = STAGE_UNITS, kStageBytes = kStageUnits * kUnitBytes;

// A team has a warp for each slice. The teams take the tiles of a block in turn.
constexpr int kTeams = 2, kWarps = kTeams * kMostSlices;

// A packed matrix, dealt to the blocks in runs of tiles.
struct Matrix {
  const u8* weights;
  u32 tile_bytes;
  int block_tiles, longer_runs;  // the first `longer_runs` blocks have one tile more
  int unused;

  DEVICE Range run() const {
    const int block = blockIdx.x, begin = block * block_tiles + smaller(block, longer_runs);
    return {begin, begin + block_tiles + (block < longer_runs)};
  }
  DEVICE const u8* tile(int index) const { return weights + u64(u32(index)) * tile_bytes; }

  // Asks for the first `bytes` of this block's run to be brought into L2. Every warp takes its part.
  DEVICE void prefetch(int bytes, int warp, int lane) const {
    const Range tiles = run(), lines = share(smaller<i64>(i64(tiles.size()) * tile_bytes, bytes) / 128, kWarps, warp);
    const u8* from = tile(tiles.begin) + lines.begin * 128;
    for (int line = lane; line < lines.size(); line += kWarp) prefetch_line(from + line * 128);
  }
};

// A block works on `batch` tiles at a time, an even number, and holds `window` units of each slice of x at a time.
struct Blocking {
  int batch, window;
};

// One warp's way through the weights: by batch, then by window, then by tile, then by stage.
class Walk {
 public:
  const u8* from;

  DEVICE Walk(const Matrix& matrix, const Blocking& blocking, Range slice, int team)
      : matrix_(matrix), blocking_(blocking), slice_(slice), end_(matrix.run().end) {
    first_ = tile_ = slice.size() ? matrix.run().begin + team : end_;
    batch_end_ = smaller(first_ + blocking.batch, end_);
    window_ = slice.begin;
    open_tile();
  }

  DEVICE bool done() const { return tile_ >= end_; }
  DEVICE int stage_bytes() const { return smaller(kStageBytes, bytes_left_); }

  DEVICE void advance() {
    from += kStageBytes, bytes_left_ -= kStageBytes;
    if (bytes_left_ > 0) return;
    if ((tile_ += kTeams) >= batch_end_) {
      if ((window_ += blocking_.window) >= slice_.end) {
        window_ = slice_.begin, first_ += blocking_.batch;
        batch_end_ = smaller(first_ + blocking_.batch, end_);
      }
      tile_ = first_;
    }
    open_tile();
  }

 private:
  DEVICE void open_tile() {
    from = matrix_.tile(tile_) + u32(window_ * kUnitBytes);
    bytes_left_ = smaller(blocking_.window, slice_.end - window_) * kUnitBytes;
  }

  const Matrix& matrix_;
  const Blocking& blocking_;
  Range slice_;
  int end_, first_, batch_end_, window_, tile_, bytes_left_;
};

struct Rings {
  u8 stages[kWarps][kDepth][kStageBytes];
  Barrier barriers[kWarps][4];
  static_assert(kDepth <= 4, "the host counts on this size");
};

class WeightRing {
 public:
  DEVICE WeightRing(Rings& rings, Walk walk, int warp, int lane)
      : slots_(rings.stages[warp][0]), barriers_(rings.barriers[warp]), walk_(walk), lane_(lane) {
#if NIBBLE_ARCH >= 90
    if (elect_one()) {
      for (int slot = 0; slot < kDepth; ++slot) barrier_init(barriers_ + slot, 1);
      fence_async();
    }
    sync_warp();
#endif
  }

  // The first request for each of these slots. They go in order.
  DEVICE void fill(Range slots) {
#pragma unroll 1
    for (int slot = slots.begin; kPrefetch && slot < slots.end; ++slot) request(slot);
  }

  DEVICE bool all_requested() const { return walk_.done(); }

  // Moves the next stage, of kCount units, into registers and frees its slot.
  template <int kCount>
  DEVICE void take(LaneWeights (&stage)[kCount]) {
    const int slot = taken_ % kDepth;
    if constexpr (!kPrefetch) request(slot);
#if NIBBLE_ARCH >= 90
    barrier_await(barriers_ + slot, taken_ / kDepth % 2);
#else
    await_copies<kDepth - 1>();
    sync_warp();
#endif
#pragma unroll
    for (int u = 0; u < kCount; ++u) stage[u].load(slots_ + slot * kStageBytes + u * kUnitBytes, lane_);
    sync_warp();
    if constexpr (kPrefetch) request(slot);
    ++taken_;
  }

 private:
  DEVICE void request(int slot) {
    if (!walk_.done()) {
      u8* to = slots_ + slot * kStageBytes;
      const int bytes = walk_.stage_bytes();
#if NIBBLE_ARCH >= 90
      if (elect_one()) {
        barrier_arrive_expecting(barriers_ + slot, bytes);
        copy_bulk(to, walk_.from, bytes, barriers_ + slot, streaming_policy());
      }
#else
#pragma unroll
      for (int at = 0; at < kStageBytes; at += kWarp * 16)
        if (at + lane_ * 16 < bytes) copy_async(to + at + lane_ * 16, walk_.from + at + lane_ * 16);
#endif
      walk_.advance();
    }
#if NIBBLE_ARCH < 90
    commit_copies();
#endif
  }

  u8* slots_;
  Barrier* barriers_;
  Walk walk_;
  int lane_;
  u32 taken_ = 0;
};
