// The portable matmul in 8 bits: y = x W on `mma.sync`, for x from quantize.cu and the weights of weights.cuh. A block
// takes one piece of linear/gemm_work.cuh, with all of K, behind a ring of STAGES asynchronous copies.
#include "int8/product.cuh"
#include "linear/gemm_stage.cuh"

struct Params {
  const Vector* x;
  Work work;
  Scales scales;
};

constexpr int kThreads = kWarps * kWarp, kRowChunks = kUnitInputs / 16;

struct Stage : WeightStage<kWarps, kWarpTiles> {
  Vector x[kTokens][kRowChunks];  // chunk c of token t sits at c ^ (t % 8), which keeps matrices off shared banks
  Float4 scales[kTokens / 4];

  // Tokens beyond the piece's are junk, and so are their sums, which nobody stores.
  DEVICE void request(const Params& p, const Piece& piece, int unit, int warp, int lane) {
    const Work& work = p.work;
    const int tile = piece.first_tile + warp * kWarpTiles;
    request_weights(warp, lane, [&](int r) { return work.unit_at(smaller(tile + r, work.tiles - 1), unit); });
#pragma unroll
    for (int first = 0; first < kTokens; first += kThreads / kRowChunks) {
      const int row = first + threadIdx.x / kRowChunks, chunk = threadIdx.x % kRowChunks;
      const i64 token = piece.first_token + row;
      if (row < work.piece_tokens)
        copy_async(&x[row][chunk ^ row % 8], p.x + (token * work.units + unit) * kRowChunks + chunk);
    }
    if (threadIdx.x * 4 < work.piece_tokens)
      copy_async(&scales[threadIdx.x], p.scales.of_tokens(unit, piece.first_token) + threadIdx.x * 4);
  }

  DEVICE void multiply(Sums& sums, const Float2 (&inverses)[kWarpTiles], int warp, int lane) const {
    LaneWeights own[kWarpTiles];
    load(own, warp, lane);
    u32 a[kWarpTiles][kByteSteps][4];
#pragma unroll
    for (int i = 0; i < kWarpTiles * kByteSteps; ++i)
      to_bytes(a[i / kByteSteps][i % kByteSteps], own[i / kByteSteps], inverses[i / kByteSteps], i % kByteSteps);
#pragma unroll
    for (int first = 0; first < kTokens; first += 16) {
      int exact[kWarpTiles][8] = {};
#pragma unroll
      for (int step = 0; step < kByteSteps; ++step) {
        u32 b[4];
        load_matrices(b, &x[first + lane / 16 * 8 + lane % 8][(2 * step + lane / 8 % 2) ^ lane % 8]);
#pragma unroll
        for (int i = 0; i < 2 * kWarpTiles; ++i)
          mma_bytes(reinterpret_cast<int (&)[4]>(exact[i / 2][i % 2 * 4]), a[i / 2][step], b[i % 2 * 2],
                    b[i % 2 * 2 + 1]);
      }
#pragma unroll
      for (int r = 0; r < kWarpTiles; ++r) add_scaled(sums[r] + first / 2, exact[r], scales + first / 4 + lane % 4);
    }
  }
};

NIBBLE_SHARED_BYTES(kStages * sizeof(Stage));

NIBBLE_KERNEL(kThreads, 1) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const Work& work = p.work;
  const Piece piece = work.piece(blockIdx.x);
  Stage* stages = reinterpret_cast<Stage*>(shared_memory());
  Float2 inverses[kWarpTiles];
#pragma unroll
  for (int r = 0; r < kWarpTiles; ++r) inverses[r] = p.scales.of_rows(work, piece, r, warp, lane).inverses;
  release_next();
  await_previous();
  for (int unit = 0; unit < kStages - 1; ++unit) {
    if (unit < work.units) stages[unit].request(p, piece, unit, warp, lane);
    commit_copies();
  }

  Sums sums = {};
#pragma unroll 1
  for (u32 unit = 0; unit < work.units; ++unit) {
    await_copies<kStages - 2>();
    sync_block();
    if (const u32 ahead = unit + kStages - 1; ahead < work.units)
      stages[ahead % kStages].request(p, piece, ahead, warp, lane);
    commit_copies();
    stages[unit % kStages].multiply(sums, inverses, warp, lane);
  }
  p.scales.finish(work, piece, sums, warp, lane);
}
