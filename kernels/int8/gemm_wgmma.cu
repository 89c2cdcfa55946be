// The Hopper matmul in 8 bits: y = x W on `wgmma`, for the bytes of quantize.cu and weights.cu. Blocks are persistent
// and take the pieces of linear/gemm_work.cuh in turn, each with all of K.
//
// One thread feeds a ring of STAGES units. The blocks of a cluster have the same tokens, and take turns to fetch x for
// all. Two warpgroups multiply 64 rows each.
//
// Parameter: STAGED_OUTPUT (linear/staged_output.cuh).
#include "int8/product.cuh"
#include "linear/staged_output.cuh"
#include "ptx/wgmma_bytes.cuh"

struct Params {
  TensorMap x;        // [tokens, K], in tiles of a piece's tokens x a unit
  TensorMap weights;  // [tiles, units x 16 rows, a unit], in tiles of one unit of the tiles that a block takes
  Work work;
  Scales scales;
};

static_assert(kWarps == 8 && kWarpTiles == 1 && kDown == 1);
constexpr int kThreads = kWarps * kWarp + kWarpgroup;

struct Shared {
  u8 x[kStages][kTokens * kUnitInputs];
  u8 weights[kStages][2][64 * kUnitInputs];
  Barrier full[kStages], empty[kStages];
  WayOut output;
};

DEVICE void feed(const Params& p, Shared& shared) {
  const Work& work = p.work;
  Slot<kStages> slot;
  for (int index = blockIdx.x; index < work.pieces(); index += gridDim.x) {
    const Piece piece = work.piece(index);
#pragma unroll 1
    for (int unit = 0; unit < work.units; ++unit, slot.advance()) {
      Barrier* full = &shared.full[slot.index];
      barrier_await(&shared.empty[slot.index], slot.parity ^ 1);
      barrier_arrive_expecting(full, sizeof(shared.weights[0]) + work.piece_tokens * kUnitInputs);
      copy_tile(shared.weights[slot.index], p.weights, full, lasting_policy(), 0, unit * kTileRows, piece.first_tile);
      const int column = unit * kUnitInputs / 2;  // a swizzled map counts in 16 bits
      if constexpr (kCluster == 1) {
        copy_tile(shared.x[slot.index], p.x, full, lasting_policy(), column, piece.first_token, 0);
      } else if (unit % kCluster == blockIdx.x % kCluster) {
        broadcast_tile(shared.x[slot.index], p.x, full, (1 << kCluster) - 1, column, piece.first_token, 0);
      }
    }
  }
  // The block lasts until the other's last arrivals are in.
#pragma unroll 1
  for (int s = 0; kCluster > 1 && s < kStages; ++s, slot.advance())
    barrier_await(&shared.empty[slot.index], slot.parity ^ 1);
}

// Tokens beyond the piece's are junk, and so are their sums, which nobody stores.
DEVICE void multiply(int (&exact)[kTokens / 2], Shared& shared, Slot<kStages>& slot, int units, int warp, int lane) {
  const auto release = [&](int stage) {
    if (kCluster == 1 && lane == 0) barrier_arrive(&shared.empty[stage]);
    if (kCluster > 1 && lane < kCluster) barrier_arrive_in(&shared.empty[stage], lane);
  };
  int previous = 0;
  pin(exact);
#pragma unroll 1
  for (int unit = 0; unit < units; ++unit, previous = slot.index, slot.advance()) {
    const u64 weights = swizzled_matrix(shared.weights[slot.index][warp / 4]),
              x = swizzled_matrix(shared.x[slot.index]);
    barrier_await(&shared.full[slot.index], slot.parity);
    wgmma_fence();
#pragma unroll
    for (int chunk = 0; chunk < kUnitInputs / 16; chunk += 2) wgmma_bytes(exact, weights + chunk, x + chunk);
    wgmma_commit();
    wgmma_await<1>();
    if (unit > 0) release(previous);
  }
  wgmma_await<0>();
  pin(exact);
  release(previous);
}

NIBBLE_SHARED_BYTES(sizeof(Shared));

NIBBLE_KERNEL(kThreads, 1) {
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  const Work& work = p.work;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if (warp == kWarps && lane < 2) prefetch_tensor_map(lane ? p.x : p.weights);
  if (threadIdx.x < kStages) {
    barrier_init(&shared.full[threadIdx.x], 1);
    barrier_init(&shared.empty[threadIdx.x], kCluster * kWarps);
    fence_async();
  }
  shared.output.open();
  kCluster > 1 ? sync_cluster() : sync_block();
  release_next();
  await_previous();

  if (warp >= kWarps) {
    shrink_registers<40>();
    if (warp == kWarps && elect_one()) feed(p, shared);
    if (warp > kWarps) shared.output.store_pieces(work);
  } else {
    grow_registers<232>();
    Slot<kStages> slot;
    int round = 0;
    for (int index = blockIdx.x; index < work.pieces(); index += gridDim.x, ++round) {
      const Piece piece = work.piece(index);
      const PieceScales scales(p.scales, work, piece, warp, lane);
      ExactSums exact = {};
      multiply(exact[0], shared, slot, work.units, warp, lane);
      Sums sums;
      scales.apply(sums, exact, p.scales, work, piece, warp, lane);
      shared.output.put(work, piece, round, sums, warp, lane);
    }
    shared.output.store_last(work, round - 1);
  }
}
