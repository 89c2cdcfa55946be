// The Hopper tiled matmul: y = x W on `wgmma`. Blocks are persistent and take the pieces of gemm_work.cuh in turn.
//
// One thread feeds a ring of STAGES, weights first and x only after the wait for the previous launch. In a cluster,
// blocks with the same tokens take turns to fetch x for all, and those with the same rows each fetch a part of every
// stage of the weights, so no block gets a lap ahead of another. The WARPS other warps multiply (wgmma_ring.cuh).
//
// Parameters: REGISTERS, what each of those may use once the feeding warpgroup has given up its own, or 0 for no
// exchange; STAGED_OUTPUT (staged_output.cuh), which needs that warpgroup.
#include "linear/staged_output.cuh"
#include "linear/wgmma_ring.cuh"
#include "ptx/copy.cuh"

struct Params {
  TensorMap x;        // [tokens, K], in tiles of a piece's tokens x 64
  TensorMap weights;  // [tiles, rows of at most 2 KiB, words], in tiles of one stage of the tiles that a block fetches
  Work work;
  int early_stages;  // whose weights are requested before the wait
};

constexpr int kThreads = kWarps * kWarp + (REGISTERS ? kWarpgroup : kWarp);
// Shorter batches need fewer registers for their fragments.
constexpr int kSumRegisters = kWarpTiles * kTokens / 2 * (kCombine == kHere ? 2 : 1);
constexpr int kBatchSteps = (REGISTERS && REGISTERS - kSumRegisters < 56 ? 2 : 4) / kWarpTiles;

struct Shared : WgmmaRing<kStages, kTokens, kBlockTiles> {
  WayOut output;
};

// A block's place in its cluster.
struct Rank {
  int across = blockIdx.x % kAcross, down = blockIdx.x / kAcross % kDown;

  DEVICE u16 with_same_tokens() const { return ((1 << kAcross) - 1) << down * kAcross; }
  DEVICE u16 with_same_rows() const { return ((1 << kCluster) - 1) / ((1 << kAcross) - 1) << across; }
  DEVICE bool is_fed_by(int block) const { return (with_same_tokens() | with_same_rows()) >> block & 1; }
};

DEVICE void feed(const Params& p, Shared& shared) {
  constexpr int kStageRows = (kStageBytes + 2047) / 2048;
  const Work& work = p.work;
  const Rank rank;
  const u64 policy = work.token_blocks == 1 ? streaming_policy() : lasting_policy();
  const auto stages_of = [&](const Piece& piece) {
    const Range units = work.units_of(piece.slices);
    return Range{units.begin * kUnitStages, units.end * kUnitStages};
  };
  const auto request_weights = [&](const Piece& piece, int stage, int slot) {
    const int x_bytes = kStagePanels * work.piece_tokens * kPanelInputs * 2;
    const bool has_weights = stage % kWeightStages == 0;
    barrier_arrive_expecting(&shared.full[slot], (has_weights ? sizeof(shared.weights[0]) : 0) + x_bytes);
    if (!has_weights) return;
    auto& to = shared.weights[slot / kWeightStages];
    const int row = stage / kWeightStages * kStageRows, tile = rank.down * (kBlockTiles / kDown);
    if constexpr (kDown == 1) {
      copy_tile(to, p.weights, &shared.full[slot], policy, 0, row, piece.first_tile);
    } else {
      broadcast_tile(to[tile], p.weights, &shared.full[slot], rank.with_same_rows(), 0, row, piece.first_tile + tile);
    }
  };
  const auto request_x = [&](const Piece& piece, int stage, int slot) {
#pragma unroll
    for (int i = 0; i < kStagePanels; ++i) {
      const int panel = stage * kStagePanels + i;
      u8* to = shared.x[slot][i];
      if constexpr (kAcross == 1) {
        copy_tile(to, p.x, &shared.full[slot], lasting_policy(), panel * kPanelInputs, piece.first_token, 0);
      } else if (panel % kAcross == rank.across) {
        broadcast_tile(to, p.x, &shared.full[slot], rank.with_same_tokens(), panel * kPanelInputs, piece.first_token,
                       0);
      }
    }
  };

  const Piece first = work.piece(blockIdx.x);
  int early = smaller(p.early_stages, stages_of(first).size());
  for (int s = 0; s < early; ++s) request_weights(first, stages_of(first).begin + s, s);
  await_previous();

  Slot<kStages> slot;
  for (int index = blockIdx.x; index < work.pieces(); index += gridDim.x) {
    const Piece piece = work.piece(index);
    const Range stages = stages_of(piece);
#pragma unroll 1
    for (int stage = stages.begin; stage < stages.end; ++stage, slot.advance()) {
      if (early) {
        --early;
      } else {
        barrier_await(&shared.empty[slot.index], slot.parity ^ 1);
        request_weights(piece, stage, slot.index);
      }
      request_x(piece, stage, slot.index);
    }
  }
  // The block lasts until the others' last arrivals are in. A barrier of the cluster would wait for the stores too.
#pragma unroll 1
  for (int s = 0; kCluster > 1 && s < kStages; ++s, slot.advance())
    barrier_await(&shared.empty[slot.index], slot.parity ^ 1);
}

// Tells the feeders that this warp is done with a stage.
DEVICE void release(Barrier* empty, int lane) {
  if (kCluster == 1 && lane == 0) barrier_arrive(empty);
  if (kCluster > 1 && Rank().is_fed_by(lane)) barrier_arrive_in(empty, lane);
}

NIBBLE_SHARED_BYTES(sizeof(Shared));

NIBBLE_KERNEL(kThreads, 1) {
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0);
  // Beside many sums the assembler would read the lane from its slow special register again in every unit.
  const int lane = STAGED_OUTPUT ? shuffle_xor(int(threadIdx.x % kWarp), 0) : threadIdx.x % kWarp;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if (warp == kWarps && lane < 2) prefetch_tensor_map(lane ? p.x : p.weights);
  if (threadIdx.x < kStages) {
    barrier_init(&shared.full[threadIdx.x], 1);
    barrier_init(&shared.empty[threadIdx.x], (kAcross + kDown - 1) * kWarps);
    fence_async();
  }
  shared.output.open();
  kCluster > 1 ? sync_cluster() : sync_block();
  release_next();

  if (warp >= kWarps) {
    if constexpr (REGISTERS > 0) shrink_registers<kWarps == 8 ? 40 : 32>();
    if (warp == kWarps && elect_one()) feed(p, shared);
    if (warp > kWarps) shared.output.store_pieces(p.work);
  } else {
    if constexpr (REGISTERS > 0) grow_registers<REGISTERS>();
    await_previous();
    Slot<kStages> slot;
    int round = 0;
    for (int index = blockIdx.x; index < p.work.pieces(); index += gridDim.x, ++round) {
      const Piece piece = p.work.piece(index);
      Sums totals = {};
      for (int slice = piece.slices.begin; slice < piece.slices.end; ++slice) {
        Sums sums;
        // Rows of x beyond the piece's tokens are junk, and so are their sums, which nobody stores.
        shared.multiply<kBatchSteps, false, false>(sums, slot, p.work.units_of({slice, slice + 1}).size(), warp, lane,
                                                   [&](Barrier* empty) { release(empty, lane); });
        if constexpr (kCombine == kOneSlice) {
          shared.output.put(p.work, piece, round, sums, warp, lane);
        } else {
          p.work.end_slice(piece, slice, sums, totals, warp, lane);
        }
      }
      if constexpr (kCombine == kHere) shared.output.put(p.work, piece, round, totals, warp, lane);
    }
    shared.output.store_last(p.work, round - 1);
  }
}
