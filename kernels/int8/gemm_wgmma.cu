// The Hopper matmul in 8 bits: y = x W on `wgmma`, for x from quantize.cu and the weights of weights.cuh. Blocks are
// persistent and take the pieces of linear/gemm_work.cuh in turn, each with all of K.
//
// One thread feeds a ring of STAGES units. The blocks of a cluster have the same tokens, and take turns to fetch x for
// all. Two warpgroups multiply 64 rows each, by half of the tokens at a time, since the exact sums need registers of
// their own. They take turns on the tensor cores: while one multiplies, the other scales its sums.
#include "int8/product.cuh"
#include "ptx/copy.cuh"
#include "ptx/wgmma_bytes.cuh"

struct Params {
  TensorMap x;        // [padded tokens, K], in tiles of a piece's tokens x a unit
  TensorMap weights;  // [tiles, units, words], in tiles of one unit of the tiles that a block takes
  Work work;
  Scales scales;
};

static_assert(kWarps == 8 && kWarpTiles == 1 && kDown == 1);
constexpr int kThreads = kWarps * kWarp + kWarpgroup, kHalfTokens = kTokens / 2;
constexpr int kTurnBarriers = 1;  // one for each warpgroup

struct Shared {
  u8 x[kStages][2][kHalfTokens * kUnitInputs];
  u8 weights[kStages][kBlockTiles][kUnitBytes];
  Float4 scales[kStages][2][kHalfTokens / 4];
  Barrier full[kStages], empty[kStages];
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
      barrier_arrive_expecting(full, sizeof(shared.weights[0]) + work.piece_tokens * (kUnitInputs + sizeof(float)));
      copy_tile(shared.weights[slot.index], p.weights, full, lasting_policy(), 0, unit, piece.first_tile);
      const int column = unit * kUnitInputs / 2;  // a swizzled map counts in 16 bits
      if constexpr (kCluster == 1) {
        copy_tile(shared.x[slot.index], p.x, full, lasting_policy(), column, piece.first_token, 0);
      } else if (unit % kCluster == blockIdx.x % kCluster) {
        broadcast_tile(shared.x[slot.index], p.x, full, (1 << kCluster) - 1, column, piece.first_token, 0);
      }
      copy_bulk(shared.scales[slot.index], p.scales.of_tokens(unit, piece.first_token),
                work.piece_tokens * sizeof(float), full, lasting_policy());
    }
  }
  // The block lasts until the other's last arrivals are in.
#pragma unroll 1
  for (int s = 0; kCluster > 1 && s < kStages; ++s, slot.advance())
    barrier_await(&shared.empty[slot.index], slot.parity ^ 1);
}

struct Consumer {
  Shared& shared;
  int warp, lane;
  Slot<kStages> slot;
  int finished = -1;  // the stage that is to be released next, if any

  DEVICE void await_turn() const { named_sync(kTurnBarriers + warp / 4, 2 * kWarpgroup); }
  DEVICE void pass_turn() const { named_arrive(kTurnBarriers + 1 - warp / 4, 2 * kWarpgroup); }

  // A stage's last reads are of its scales, which a copy into it could overtake. So this comes well after their use.
  DEVICE void release() const {
    if (finished < 0) return;
    if (kCluster == 1 && lane == 0) barrier_arrive(&shared.empty[finished]);
    if (kCluster > 1 && lane < kCluster) barrier_arrive_in(&shared.empty[finished], lane);
  }

  DEVICE void fetch(LaneWeights& own) const {
    barrier_await(&shared.full[slot.index], slot.parity);
    own.load(shared.weights[slot.index][warp], lane);
  }

  // Tokens beyond the piece's are junk, and so are their sums, which nobody stores.
  DEVICE void multiply(float (&sums)[2][kHalfTokens / 2], int units, Float2 inverses) {
    LaneWeights own;
    fetch(own);
#pragma unroll 1
    for (int left = units; left > 0; --left) {
      const int stage = slot.index;
      slot.advance();
      u32 a[kByteSteps][4];
#pragma unroll
      for (int step = 0; step < kByteSteps; ++step) to_bytes(a[step], own, inverses, step), pin(a[step]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        int exact[kHalfTokens / 2];
        await_turn();
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < kByteSteps; ++step)
          wgmma_bytes(exact, a[step],
                      swizzled_matrix(shared.x[stage]) + (half * sizeof(shared.x[0][0]) + step * 32) / 16, step > 0);
        wgmma_commit();
        pass_turn();
        if (half == 0) release();
        if (half == 1 && left > 1) fetch(own);
        wgmma_await<0>();
        pin(exact);
        add_scaled(sums[half], exact, shared.scales[stage][half] + lane % 4);
        pin(sums[half]);
      }
      finished = stage;
    }
  }
};

NIBBLE_SHARED_BYTES(sizeof(Shared));

NIBBLE_KERNEL(kThreads, 1) {
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if (warp == kWarps && lane < 2) prefetch_tensor_map(lane ? p.x : p.weights);
  if (threadIdx.x < kStages) {
    barrier_init(&shared.full[threadIdx.x], 1);
    barrier_init(&shared.empty[threadIdx.x], kCluster * kWarps);
    fence_async();
  }
  kCluster > 1 ? sync_cluster() : sync_block();
  release_next();
  await_previous();

  if (warp >= kWarps) {
    shrink_registers<24>();
    if (warp == kWarps && elect_one()) feed(p, shared);
  } else {
    grow_registers<240>();
    Consumer consumer = {shared, warp, lane};
    if (warp >= 4) consumer.pass_turn();
    for (int index = blockIdx.x; index < p.work.pieces(); index += gridDim.x) {
      const Float2 inverses = p.scales.of_rows(p.work, p.work.piece(index), 0, warp, lane).inverses;
      Sums sums = {};
      consumer.multiply(reinterpret_cast<float (&)[2][kHalfTokens / 2]>(sums), p.work.units, inverses);
      // The piece is worked out again, since there are no registers to keep it.
      p.scales.finish(p.work, p.work.piece(opaque(index)), sums, warp, lane);
    }
    consumer.release();
    if (warp < 4) consumer.await_turn();
  }
}
