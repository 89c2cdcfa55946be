// How tiles of keys and values reach the shared memory of prefill_wgmma.cu.
//
// Parameters: STAGES; CHUNK_TILES, the tiles in a chunk of the fixed order, or 0; CLUSTER, 1, or 2 if blocks 2 i and
// 2 i + 1 always have the same tiles, of which each then fetches one side for both.
//
// A tile is panels of 64 channels, in the swizzled rows of 128 bytes that wgmma reads. Without chunks one thread copies
// it through a tensor map. The fixed order needs the keys at the places of tile.cuh, to which no map can take them from
// small blocks, so there a whole warpgroup copies.
#pragma once

#include "attention/prefill_work.cuh"
#include "attention/tile.cuh"
#include "attention/variant.cuh"
#include "ptx/wgmma.cuh"

constexpr int kKeys = KEYS, kWarps = 8, kStages = STAGES, kChunkTiles = CHUNK_TILES, kCluster = CLUSTER;
constexpr int kPanels = kHead / 64, kPanelBytes = kKeys * 128;
constexpr bool kChunked = kChunkTiles > 0;
static_assert(kCluster == 1 || (kCluster == 2 && !kChunked));

enum Side { kKeySide, kValueSide };
using Task = PrefillTask<Variant>;
using Panels = u8[kPanels][kPanelBytes];
using Tiles = Panels[2][kStages];  // by side

// The key that lies in this row of a tile.
DEVICE constexpr int key_in_row(int row) { return kChunked ? Tile<Variant>::key_at(row) : row; }

struct Ring {
  Barrier full[2][kStages], empty[2][kStages];

  // The cluster must meet before the first use.
  DEVICE void open() {
    if (threadIdx.x >= 2 * kStages) return;
    barrier_init(&full[threadIdx.x % 2][threadIdx.x / 2], kChunked ? kWarpgroup : 1);
    barrier_init(&empty[threadIdx.x % 2][threadIdx.x / 2], kCluster * kWarps);
    fence_async();
  }

  // Tells the feeders that this warp is done with a tile.
  DEVICE void release(Side side, int slot, int lane) {
    if (kCluster == 1 && lane == 0) barrier_arrive(&empty[side][slot]);
    if (kCluster > 1 && lane < kCluster) barrier_arrive_in(&empty[side][slot], lane);
  }
};

// Starts copying a tile. The map has the axes [sequences or blocks x KV heads, their rows, head size], or for
// token-major blocks [blocks, their rows, KV heads x head size]. One copy moves 64 channels of a tile, or of a block if
// that is less.
template <class V>
DEVICE void copy_rows(Panels& panels, const TensorMap& map, Barrier* full, const Problem<V>& problem,
                      const PrefillTask<V>& task, int kv_head, int tile) {
  const auto copy = [&](int first, int x, int y, int z) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      u8* to = panels[panel] + first * 128;
      if constexpr (kCluster == 1) copy_tile(to, map, full, lasting_policy(), x + panel * 64, y, z);
      if constexpr (kCluster == 2) broadcast_tile(to, map, full, 0b11, x + panel * 64, y, z);
    }
  };
  if constexpr (kIsPaged<V>) {
#pragma unroll 1
    for (int first = 0; first < kKeys; first += 1 << problem.block_shift) {
      // Past the sequence's end its last block comes again, whose rows are masked there. Before the blocks that it
      // still holds, block -1 lies outside the map and gives zeros.
      const int row = tile * kKeys + first;
      const int block = row < problem.first_held(task.span)
                            ? -1
                            : problem.block_of(task.sequence, smaller(row, task.span.length - 1));
      if constexpr (V::kLayout == Layout::TokenMajor) {
        copy(first, kv_head * kHead, problem.within_block(row), block);
      } else {
        copy(first, 0, problem.within_block(row), block * problem.kv_heads + kv_head);
      }
    }
  } else {
    copy(0, 0, tile * kKeys, task.sequence * problem.kv_heads + kv_head);
  }
}

// The same by all threads of a warpgroup, for the fixed order. A thread copies 8 channels of one run's rows, which
// never leave their block of a paged cache. Rows that the cache does not hold become zeros.
template <class V>
DEVICE void copy_runs(Panels& panels, Barrier* full, const Problem<V>& problem, const PrefillTask<V>& task, Side side,
                      int kv_head, int tile) {
  constexpr int kRunRows = Tile<V>::kRunRows, kRunThreads = kWarpgroup / kTileRuns, kChunks = Tile<V>::kHeadChunks;
  constexpr int kRowsAtOnce = kRunThreads / kChunks;
  const int run = threadIdx.x % kWarpgroup / kRunThreads, chunk = threadIdx.x % kChunks;
  const int row = threadIdx.x % kRunThreads / kChunks, first = tile * kKeys + run * kRunRows + row;
  const int rows = first < problem.first_held(task.span) ? 0 : task.span.length - first;
  const u8* from =
      cache_row(problem, side, rows > 0 ? problem.row_index(task.sequence, kv_head, first) : 0) + chunk * 16;
  u8* to = panels[chunk / 8] + (row * kTileRuns + run) * 128 + (chunk % 8 ^ run) * 16;
  u32 step = kRowBytes<V>;
  if constexpr (kIsPaged<V>) step *= problem.row_step();
  if (rows > kRunRows - kRowsAtOnce) {
#pragma unroll
    for (int i = 0; i < kRunRows; i += kRowsAtOnce) copy_async(to + i * kTileRuns * 128, from + i * step);
  } else {
#pragma unroll 1
    for (int i = 0; i < kRunRows; i += kRowsAtOnce)
      copy_async(to + i * kTileRuns * 128, from + (i < rows ? i * step : 0), i < rows);
  }
  barrier_arrive_after_copies(full);
}

struct Feeder {
  Tiles& tiles;
  Ring& ring;
  Slot<kStages> slot;

  DEVICE void feed(const Problem<Variant>& problem, const Task& task, const TensorMap& keys, const TensorMap& values) {
    const int kv_head = task.head / problem.group;
    for (int tile = task.tiles.begin; tile < task.tiles.end; ++tile, slot.advance()) {
#pragma unroll
      for (int side = kKeySide; side <= kValueSide; ++side) {
        Barrier* full = &ring.full[side][slot.index];
        barrier_await(&ring.empty[side][slot.index], slot.parity ^ 1);
#if CHUNK_TILES
        copy_runs(tiles[side][slot.index], full, problem, task, Side(side), kv_head, tile);
#else
        barrier_arrive_expecting(full, sizeof(Panels));
        if (kCluster == 1 || side == blockIdx.x % kCluster)
          copy_rows(tiles[side][slot.index], side ? values : keys, full, problem, task, kv_head, tile);
#endif
      }
    }
  }

  // The feeders last until their copies have landed, and the other block's last arrivals are in.
  DEVICE void drain() {
#pragma unroll 1
    for (int s = 0; (kChunked || kCluster > 1) && s < kStages; ++s, slot.advance())
      for (auto& side : ring.empty) barrier_await(&side[slot.index], slot.parity ^ 1);
  }
};
