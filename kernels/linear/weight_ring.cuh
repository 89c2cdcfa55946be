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

// Walks one slice of a run of tiles: window by window, within a window tile by tile, within a tile stage by stage.
struct Walk {
  Range tiles, slice;
  int window;
  int window_begin, tile, unit;

  DEVICE Walk(Range tiles, Range slice, int window)
      : tiles(tiles),
        slice(slice),
        window(window),
        window_begin(tiles.size() ? slice.begin : slice.end),
        tile(tiles.begin),
        unit(slice.begin) {}

  DEVICE bool done() const { return window_begin >= slice.end; }
  DEVICE int window_end() const { return smaller(window_begin + window, slice.end); }
  DEVICE int stage_units() const { return smaller(kStageUnits, window_end() - unit); }

  DEVICE void advance() {
    unit += kStageUnits;
    if (unit < window_end()) return;
    if (++tile == tiles.end) tile = tiles.begin, window_begin += window;
    unit = window_begin;
  }
};

// The weights that a later launch starts with. Once a warp has requested the last of its own, it asks for its part of
// these in L2, so that memory keeps streaming while this launch drains and the next one starts.
struct Upcoming {
  const u8* weights;
  int tiles, tile_bytes;
  int skip, bytes;  // of each block's run of tiles

  DEVICE void prefetch(int warp, int lane) const {
    const Range run = share(tiles, gridDim.x, blockIdx.x);
    const int wanted = int(smaller<i64>(i64(run.size()) * tile_bytes - skip, bytes));
    if (wanted <= 0) return;
    const Range lines = share(wanted / 128, kMostSlices, warp);
    const u8* from = weights + i64(run.begin) * tile_bytes + skip + lines.begin * 128;
#if NIBBLE_ARCH >= 90 && !LINE_PREFETCH
    if (lane == 0 && lines.size()) prefetch_bulk(from, lines.size() * 128);
#else
    for (int line = lane; line < lines.size(); line += kWarp) prefetch_line(from + line * 128);
#endif
  }
};

class WeightRing {
 public:
  static constexpr int kBytes = kDepth * kStageBytes;

  DEVICE WeightRing(u8* slots, Barrier* barriers, const u8* weights, int units, Walk walk, int lane)
      : slots_(slots), barriers_(barriers), weights_(weights), units_(units), walk_(walk), lane_(lane) {
    policy_ = streaming_policy();
#if NIBBLE_ARCH >= 90
    if (lane == 0) {
      for (int slot = 0; slot < kDepth; ++slot) barrier_init(barriers + slot, 1);
      fence_async();
    }
    sync_warp();
#endif
    if constexpr (kPrefetch) {
#pragma unroll 1
      for (int slot = 0; slot < kDepth; ++slot) request(slot);
    }
  }

  DEVICE bool all_requested() const { return walk_.done(); }

  // Moves the next stage, of `count` units, into registers and frees its slot.
  DEVICE void take(LaneWeights (&stage)[kStageUnits], int count) {
    if constexpr (!kPrefetch) request(slot_);
#if NIBBLE_ARCH >= 90
    barrier_await(barriers_ + slot_, parity_);
#else
    await_copies<kDepth - 1>();
    sync_warp();
#endif
#pragma unroll
    for (int u = 0; u < kStageUnits; ++u)
      if (u == 0 || u < count) stage[u].load(slots_ + slot_ * kStageBytes + u * kUnitBytes, lane_);
    sync_warp();
    if constexpr (kPrefetch) request(slot_);
    if (++slot_ == kDepth) slot_ = 0, parity_ ^= 1;
  }

 private:
  DEVICE void request(int slot) {
    if (!walk_.done()) {
      const u8* from = weights_ + (i64(walk_.tile) * units_ + walk_.unit) * kUnitBytes;
      u8* to = slots_ + slot * kStageBytes;
      const int bytes = walk_.stage_units() * kUnitBytes;
#if NIBBLE_ARCH >= 90
      if (lane_ == 0) {
        barrier_arrive_expecting(barriers_ + slot, bytes);
        copy_bulk(to, from, bytes, barriers_ + slot, policy_);
      }
#else
#pragma unroll
      for (int at = 0; at < kStageBytes; at += kWarp * 16)
        if (at + lane_ * 16 < bytes) copy_async_streaming(to + at + lane_ * 16, from + at + lane_ * 16, policy_);
#endif
      walk_.advance();
    }
#if NIBBLE_ARCH < 90
    commit_copies();
#endif
  }

  u8* slots_;
  Barrier* barriers_;
  const u8* weights_;
  int units_;
  Walk walk_;
  int lane_;
  u64 policy_;
  int slot_ = 0;
  u32 parity_ = 0;
};
