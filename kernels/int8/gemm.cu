// The portable matmul in 8 bits: y = x W on `mma.sync`, for the bytes of quantize.cu and weights.cu. A block takes one
// piece of linear/gemm_work.cuh, with all of K, behind a ring of STAGES asynchronous copies.
#include "int8/product.cuh"
#include "ptx/copy.cuh"

struct Params {
  const Vector* x;
  const Vector* weights;
  Work work;
  Scales scales;
};

constexpr int kThreads = kWarps * kWarp, kRowChunks = kUnitInputs / 16, kRowsAtOnce = kThreads / kRowChunks;

// Chunk c of row r sits at c ^ (r % 8), which keeps matrices off shared banks.
struct Stage {
  Vector x[kTokens][kRowChunks], weights[kBlockTiles * kTileRows][kRowChunks];

  // Beyond the piece its last token and the last tile come again. Nobody stores their sums.
  DEVICE void request(const Params& p, const Piece& piece, int unit) {
    const int chunk = threadIdx.x % kRowChunks, units = p.work.units;
#pragma unroll
    for (int first = 0; first < kTokens; first += kRowsAtOnce) {
      const int row = first + threadIdx.x / kRowChunks;
      const i64 token = smaller(piece.first_token + row, piece.end_token - 1);
      copy_async(&x[row][chunk ^ row % 8], p.x + (token * units + unit) * kRowChunks + chunk);
    }
#pragma unroll
    for (int first = 0; first < kBlockTiles * kTileRows; first += kRowsAtOnce) {
      const int row = first + threadIdx.x / kRowChunks;
      const i64 tile = smaller(piece.first_tile + row / kTileRows, p.work.tiles - 1);
      copy_async(&weights[row][chunk ^ row % 8],
                 p.weights + ((tile * units + unit) * kTileRows + row % kTileRows) * kRowChunks + chunk);
    }
  }

  DEVICE void multiply(ExactSums& exact, int warp, int lane) const {
#pragma unroll
    for (int chunk = 0; chunk < kRowChunks; chunk += 2) {
      u32 a[kWarpTiles][4];
#pragma unroll
      for (int r = 0; r < kWarpTiles; ++r)
        load_matrices(a[r], &weights[(warp * kWarpTiles + r) * kTileRows + lane % 16][(chunk + lane / 16) ^ lane % 8]);
#pragma unroll
      for (int first = 0; first < kTokens; first += 16) {
        u32 b[4];
        load_matrices(b, &x[first + lane / 16 * 8 + lane % 8][(chunk + lane / 8 % 2) ^ lane % 8]);
#pragma unroll
        for (int i = 0; i < 2 * kWarpTiles; ++i)
          mma_bytes(reinterpret_cast<int (&)[4]>(exact[i / 2][first / 2 + i % 2 * 4]), a[i / 2], b[i % 2 * 2],
                    b[i % 2 * 2 + 1]);
      }
    }
  }
};

NIBBLE_SHARED_BYTES(kStages * sizeof(Stage));

NIBBLE_KERNEL(kThreads, 1) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const Work& work = p.work;
  const Piece piece = work.piece(blockIdx.x);
  Stage* stages = reinterpret_cast<Stage*>(shared_memory());
  release_next();
  await_previous();
  for (int unit = 0; unit < kStages - 1; ++unit) {
    if (unit < work.units) stages[unit].request(p, piece, unit);
    commit_copies();
  }

  const PieceScales scales(p.scales, work, piece, warp, lane);
  ExactSums exact = {};
#pragma unroll 1
  for (u32 unit = 0; unit < work.units; ++unit) {
    await_copies<kStages - 2>();
    sync_block();
    if (const u32 ahead = unit + kStages - 1; ahead < work.units) stages[ahead % kStages].request(p, piece, ahead);
    commit_copies();
    stages[unit % kStages].multiply(exact, warp, lane);
  }
  Sums sums;
  scales.apply(sums, exact, p.scales, work, piece, warp, lane);
  work.end_slice(piece, 0, sums, sums, warp, lane);
}
