// The portable tiled matmul: y = x W on `mma.sync`, behind a ring of STAGES asynchronous copies. A block takes one
// piece of gemm_work.cuh. Rows of x are aligned to 16 bytes and padded with zeros to a multiple of that.
//
// A unit's weights are in registers while it is multiplied, so their ring has one stage fewer than that of x. That lets
// a tile of 128 tokens by 256 rows fit 99 KB; with fewer rows, reading x from shared memory is the limit.
#include "linear/gemm_stage.cuh"
#include "linear/gemm_work.cuh"

struct Params {
  const T* x;
  i64 x_stride;
  Work work;
  int k;
};

constexpr int kThreads = kWarps * kWarp;
using Inputs = InputStage<kTokens, kWarps>;
using Weights = WeightStage<kWarps, kWarpTiles>;

struct Shared {
  Inputs inputs[kStages];
  Weights weights[kStages - 1];
};

// Requests a piece's units in order.
class Fetcher {
 public:
  DEVICE Fetcher(const Params& p, const Piece& piece, int first_unit, int warp, int lane)
      : p_(p), warp_(warp), lane_(lane), input_(first_unit * kUnitInputs + Inputs::input_of_thread()) {
#pragma unroll
    for (int r = 0; r < kWarpTiles; ++r)
      tiles_[r] = p.work.unit_at(smaller(piece.first_tile + warp * kWarpTiles + r, p.work.tiles - 1), first_unit);
    // Rows beyond the piece's tokens repeat its last. Nobody stores their sums.
#pragma unroll
    for (int i = 0; i < Inputs::kThreadRows; ++i)
      rows_[i] = opaque(smaller(piece.first_token + Inputs::row_of_thread(i), piece.end_token - 1));
  }

  DEVICE void request(Weights& stage) {
    stage.request_weights(warp_, lane_, [&](int r) { return tiles_[r]; });
#pragma unroll
    for (const u8*& tile : tiles_) tile += kUnitBytes;
  }

  DEVICE void request(Inputs& stage) {
    const bool valid = input_ < p_.k;
    const T* column = p_.x + (valid ? input_ : 0);
#pragma unroll
    for (int i = 0; i < Inputs::kThreadRows; ++i) stage.request_x(i, column + u64(rows_[i]) * u32(p_.x_stride), valid);
    input_ += kUnitInputs;
  }

 private:
  const Params& p_;
  int warp_, lane_, input_;
  const u8* tiles_[kWarpTiles];
  u32 rows_[Inputs::kThreadRows];
};

NIBBLE_SHARED_BYTES(sizeof(Shared));

NIBBLE_KERNEL(kThreads, 1) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const Work& work = p.work;
  const Piece piece = work.piece(blockIdx.x);
  const Range units = work.units_of(piece.slices);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  Fetcher fetcher(p, piece, units.begin, warp, lane);

  for (int s = 0; s < smaller(kStages - 1, units.size()); ++s) fetcher.request(shared.weights[s]);
  release_next();
  await_previous();
  for (int s = 0; s < kStages - 1; ++s) {
    if (s < units.size()) fetcher.request(shared.inputs[s]);
    commit_copies();
  }

  Sums totals = {};
  int slot = 0, weight_slot = 0;
  for (int slice = piece.slices.begin; slice < piece.slices.end; ++slice) {
    Sums sums = {};
    const Range run = work.units_of({slice, slice + 1});
#pragma unroll 1
    for (int unit = run.begin; unit < run.end; ++unit) {
      await_copies<kStages - 2>();
      sync_warp();
      LaneWeights own[kWarpTiles];
      shared.weights[weight_slot].load(own, warp, lane);
      sync_block();
      if (unit + kStages - 1 < units.end) {
        fetcher.request(shared.weights[weight_slot]);
        fetcher.request(shared.inputs[slot ? slot - 1 : kStages - 1]);
      }
      commit_copies();
      shared.inputs[slot].multiply_by(sums, own, lane);
      if (++slot == kStages) slot = 0;
      if (++weight_slot == kStages - 1) weight_slot = 0;
    }
    work.end_slice(piece, slice, sums, totals, warp, lane);
  }
  work.end_piece(piece, totals, warp, lane);
}
