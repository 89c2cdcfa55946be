// A warp's private ring of weight stages in shared memory, and how the GEMVs deal a matrix to their blocks.
//
// Parameters: TEAMS, DEPTH (stages), STAGE_UNITS, PREFETCH. With PREFETCH a stage is requested as soon as its slot is
// free; without, when it is needed. From sm_90 on stages come as bulk copies; before, the lanes copy them.
#pragma once

#include "linear/layout.cuh"
#include "ptx/bulk.cuh"
#include "ptx/copy.cuh"

constexpr bool kPrefetch = PREFETCH;
constexpr int kDepth = DEPTH, kStageUnits = STAGE_UNITS, kStageBytes = kStageUnits * kUnitBytes;

// A team has a warp for each slice. The teams take the tiles of a block in turn.
constexpr int kTeams = TEAMS, kWarps = kTeams * kMostSlices;

// A packed matrix, dealt to the blocks in runs of tiles.
struct Matrix {
  const u8* weights;
  u32 tile_bytes;
  int block_tiles, longer_runs;  // the first `longer_runs` blocks have one tile more
  int tiles;                     // blocks whose run would start beyond them have none

  DEVICE Range run() const {
    const int block = blockIdx.x, begin = block * block_tiles + smaller(block, longer_runs);
    return {smaller(begin, tiles), smaller(begin + block_tiles + (block < longer_runs), tiles)};
  }
  DEVICE const u8* tile(int index) const { return weights + u64(u32(index)) * tile_bytes; }

  // Asks for the first `bytes` of this block's run to be brought into L2. Every warp takes its part.
  DEVICE void prefetch(int bytes, int warp, int lane) const {
    const Range tiles = run(), lines = share(smaller<i64>(i64(tiles.size()) * tile_bytes, bytes) / 128, kWarps, warp);
    const u8* from = tile(tiles.begin) + lines.begin * 128;
    for (int line = lane; line < lines.size(); line += kWarp) prefetch_line(from + line * 128);
  }
};

struct Rings {
  u8 stages[kWarps][kDepth][kStageBytes];
  Barrier barriers[kWarps][4];
  static_assert(kDepth <= 4, "the host counts on this size");
};

// A Walk gives the stages in order. It has done(), stage_bytes(), advance(), and each_part(visit), which calls
// visit(offset in the stage, source, bytes) for each contiguous part of the stage.
template <class Walk>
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
    const int slot = next_;
    if constexpr (!kPrefetch) request(slot);
#if NIBBLE_ARCH >= 90
    barrier_await(barriers_ + slot, parity_);
#else
    await_copies<kDepth - 1>();
    sync_warp();
#endif
#pragma unroll
    for (int u = 0; u < kCount; ++u) stage[u].load(slots_ + slot * kStageBytes + u * kUnitBytes, lane_);
#if NIBBLE_ARCH >= 90
    // The copy engine does not queue behind these loads, and a neighbouring block's traffic can hold them up for longer
    // than the refill takes.
    u32 mixed = 0;
#pragma unroll
    for (const LaneWeights& unit : stage) mixed ^= unit.witness();
    await_loaded(mixed);
#endif
    sync_warp();
    if constexpr (kPrefetch) request(slot);
    if (++next_ == kDepth) next_ = 0, parity_ ^= 1;
  }

 private:
  DEVICE void request(int slot) {
    if (!walk_.done()) {
      u8* to = slots_ + slot * kStageBytes;
#if NIBBLE_ARCH >= 90
      if (elect_one()) {
        barrier_arrive_expecting(barriers_ + slot, walk_.stage_bytes());
        walk_.each_part([&](int offset, const u8* from, int bytes) {
          copy_bulk(to + offset, from, bytes, barriers_ + slot, streaming_policy());
        });
      }
#else
      walk_.each_part([&](int offset, const u8* from, int bytes) {
#pragma unroll
        for (int at = 0; at < kStageBytes; at += kWarp * 16)
          if (at + lane_ * 16 < bytes) copy_async(to + offset + at + lane_ * 16, from + at + lane_ * 16);
      });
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
  int lane_, next_ = 0;
  u32 parity_ = 0;
};
