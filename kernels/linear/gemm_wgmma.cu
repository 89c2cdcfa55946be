// The Hopper tiled matmul: y = x W on `wgmma`. Blocks are persistent and take the pieces of gemm_work.cuh in turn.
//
// One thread feeds a ring of STAGES units, weights first and x only after the wait for the previous launch. In a
// cluster of two, each block fetches half of x for both. The WARPS other warps expand weights in registers, as the A
// operand, while their previous batch of wgmma runs.
//
// Parameter: REGISTERS, what each of those may use once the feeding warpgroup has given up its own; 0 for no exchange.
#include "linear/gemm_work.cuh"
#include "ptx/copy.cuh"
#include "ptx/wgmma.cuh"

struct Params {
  TensorMap x;        // [tokens, K], in tiles of a piece's tokens x 64
  TensorMap weights;  // [tiles, rows of units, words], in tiles of one unit of each of the block's tiles
  Work work;
};

constexpr int kThreads = kWarps * kWarp + (REGISTERS ? kWarpgroup : kWarp);
constexpr int kPanelInputs = 64, kPanelBytes = kTokens * kPanelInputs * 2;
// Units requested before the wait. More would hold up the loads of the small launches ahead.
constexpr int kEarlyUnits = 2;
constexpr int kBatchSteps = 4 / kWarpTiles, kBatches = kUnitSteps / kBatchSteps;
static_assert(kBatches % 2 == 0, "a unit ends in the second of the two fragment buffers");

struct Shared {
  u8 x[kStages][kUnitInputs / kPanelInputs][kPanelBytes];
  u8 weights[kStages][kBlockTiles][kUnitBytes];
  Barrier full[kStages], empty[kStages];
};

DEVICE void feed(const Params& p, Shared& shared) {
  constexpr int kUnitRows = (kUnitBytes + 2047) / 2048;
  const Work& work = p.work;
  const u64 policy = work.token_blocks == 1 ? streaming_policy() : lasting_policy();
  const auto request_weights = [&](const Piece& piece, int unit, int slot) {
    barrier_arrive_expecting(&shared.full[slot], sizeof(shared.weights[0]) + work.piece_tokens * kUnitInputs * 2);
    copy_tile(shared.weights[slot], p.weights, &shared.full[slot], policy, 0, unit * kUnitRows, piece.first_tile);
  };

  prefetch_tensor_map(p.x);
  const Piece first = work.piece(blockIdx.x);
  const Range first_units = work.units_of(first.slices);
  int early = smaller(kEarlyUnits, first_units.size());
  for (int s = 0; s < early; ++s) request_weights(first, first_units.begin + s, s);
  await_previous();

  Slot<kStages> slot;
  for (int index = blockIdx.x; index < work.pieces(); index += gridDim.x) {
    const Piece piece = work.piece(index);
    const Range units = work.units_of(piece.slices);
    for (int unit = units.begin; unit < units.end; ++unit, slot.advance()) {
      if (early) {
        --early;
      } else {
        barrier_await(&shared.empty[slot.index], slot.parity ^ 1);
        request_weights(piece, unit, slot.index);
      }
      Barrier* full = &shared.full[slot.index];
      const auto input = [&](int panel) { return unit * kUnitInputs + panel * kPanelInputs; };
      if constexpr (kCluster == 2) {
        const int panel = blockIdx.x % 2;
        broadcast_tile<2>(shared.x[slot.index][panel], p.x, full, input(panel), piece.first_token, 0);
      } else {
        for (int panel = 0; panel < 2; ++panel)
          copy_tile(shared.x[slot.index][panel], p.x, full, lasting_policy(), input(panel), piece.first_token, 0);
      }
    }
  }
}

// Tells the feeders that this warp is done with a stage.
DEVICE void release(Barrier* empty, int lane) {
  if (kCluster == 1 && lane == 0) barrier_arrive(empty);
  if (kCluster > 1 && lane < kCluster) barrier_arrive_in(empty, lane);
}

// Sums `count` units from zero. Rows of x beyond the piece's tokens are junk, and so are their sums, which nobody
// stores.
DEVICE void multiply(Sums& sums, Shared& shared, Slot<kStages>& slot, int count, int warp, int lane) {
  u32 a[2][kBatchSteps][kWarpTiles][4];
  int previous = 0;
#pragma unroll 1
  for (int unit = 0; unit < count; ++unit) {
    barrier_await(&shared.full[slot.index], slot.parity);
    LaneWeights weights[kWarpTiles];
    const u64 x = swizzled_matrix(shared.x[slot.index]);
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      // Dense weights are fragments as they come, so loading a whole unit would overwrite registers that the previous
      // batch still reads. Each batch loads anew, and what it does not use is dropped.
#pragma unroll
      for (int r = 0; r < kWarpTiles; ++r)
        if (batch == 0 || kDense) weights[r].load(shared.weights[slot.index][warp * kWarpTiles + r], lane);
#pragma unroll
      for (int i = 0; i < kBatchSteps * kWarpTiles; ++i) {
        weights[i % kWarpTiles].expand(a[batch % 2][i / kWarpTiles][i % kWarpTiles],
                                       batch * kBatchSteps + i / kWarpTiles);
        pin(a[batch % 2][i / kWarpTiles][i % kWarpTiles]);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatchSteps * kWarpTiles; ++i) {
        const int step = batch * kBatchSteps + i / kWarpTiles;
        wgmma<T>(sums[i % kWarpTiles], a[batch % 2][i / kWarpTiles][i % kWarpTiles],
                 x + (step / 4 * kPanelBytes + step % 4 * 32) / 16, unit > 0 || step > 0);
      }
      wgmma_commit();
      wgmma_await<1>();
      if (batch == 0 && unit > 0) release(&shared.empty[previous], lane);
    }
    previous = slot.index;
    slot.advance();
  }
  wgmma_await<0>();
#pragma unroll
  for (int r = 0; r < kWarpTiles; ++r) pin(sums[r]);
  release(&shared.empty[previous], lane);
}

NIBBLE_KERNEL(kThreads, 1) {
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if (threadIdx.x < kStages) {
    barrier_init(&shared.full[threadIdx.x], 1);
    barrier_init(&shared.empty[threadIdx.x], kCluster * kWarps);
    fence_async();
  }
  kCluster > 1 ? sync_cluster() : sync_block();
  release_next();

  if (warp >= kWarps) {
    if constexpr (REGISTERS > 0) shrink_registers<kWarps == 8 ? 40 : 32>();
    if (warp == kWarps && elect_one()) feed(p, shared);
  } else {
    if constexpr (REGISTERS > 0) grow_registers<REGISTERS>();
    await_previous();
    Slot<kStages> slot;
    for (int index = blockIdx.x; index < p.work.pieces(); index += gridDim.x) {
      const Piece piece = p.work.piece(index);
      Sums totals;
      for (int slice = piece.slices.begin; slice < piece.slices.end; ++slice) {
        Sums sums;
        multiply(sums, shared, slot, p.work.units_of({slice, slice + 1}).size(), warp, lane);
        p.work.end_slice(piece, slice, sums, totals, warp, lane);
      }
    }
    if (kCluster > 1) sync_cluster();  // the other block may still arrive at this one's barriers
  }
}
