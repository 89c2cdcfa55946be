// The way out of a Hopper tiled matmul through shared memory.
//
// All blocks end their pieces at about the same time, so warps that stored their own sums would wait for memory while
// the tensor cores stood idle. Here they only round the sums into a tile in shared memory, and go on. The three warps
// beside the feeder apply the epilogue and store whole rows meanwhile. Nothing follows a block's last piece, so the
// multiplying warps, which are more, store that one.
//
// Parameter: STAGED_OUTPUT, whether that is done. It needs a multiple of 8 packed rows, and all of K in one block.
#pragma once

#include "linear/gemm_work.cuh"
#include "ptx/copy.cuh"
#include "ptx/wgmma.cuh"

#if STAGED_OUTPUT

class WayOut {
  static constexpr int kStorers = kWarpgroup - kWarp, kMultipliers = kWarps * kWarp;
  static constexpr int kRowVectors = kBlockTiles * 2;

 public:
  // The block must meet before the first use.
  DEVICE void open() {
    if (threadIdx.x == 0) barrier_init(&full_, kMultipliers), barrier_init(&empty_, kStorers);
  }

  // Takes a warp's sums of the block's piece number `round`.
  DEVICE void put(const Work&, const Piece&, int round, const Sums& sums, int warp, int lane) {
    barrier_await(&empty_, ~round & 1);
#pragma unroll
    for (int r = 0; r < kWarpTiles; ++r) {
      const int first = lane % 4 * 2;
      u32* to = tile_[first][place(first, (warp * kWarpTiles + r) * 2)].word + lane / 4;
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        const Float2 both = Work::sums_of(sums, r, i);
        to[Work::token_at(i) * kRowVectors * 4] = pack_pair<T>(both.x, both.y);
      }
    }
    barrier_arrive(&full_);
  }

  // The whole work of the three storing warps.
  DEVICE void store_pieces(const Work& work) {
    const int thread = threadIdx.x - kMultipliers - kWarp;
    await_previous();
    for (int index = blockIdx.x, round = 0;; index += gridDim.x, ++round) {
      const Piece piece = work.piece(index);
      if (index + gridDim.x >= work.pieces()) return prefetch_residual(work.out, piece, thread);
      barrier_await(&full_, round & 1);
      store<kStorers, 2>(work.out, piece, thread);
      barrier_arrive(&empty_);
    }
  }

  // By all multiplying warps, after their `put`.
  DEVICE void store_last(const Work& work, int round) {
    const Piece piece = work.piece(blockIdx.x + round * gridDim.x);
    barrier_await(&full_, round & 1);
    store<kMultipliers, Output::kGate ? 4 : kTokens * kRowVectors / kMultipliers>(work.out, piece, threadIdx.x);
  }

 private:
  // Where a vector of a token's row lies, so that the four tokens that a warp writes at once take different banks.
  DEVICE static int place(int token, int vector) { return vector ^ (token & 6); }

  DEVICE static void prefetch_residual(const Output& out, const Piece& piece, int thread) {
    constexpr int kLinePairs = 32, kRowLines = kRowVectors * 4 / kLinePairs;
    if (!Output::kResidual || !out.residual) return;
    const int pair = piece.first_tile * 8 + thread % kRowLines * kLinePairs;
#pragma unroll 1
    for (int token = piece.first_token + thread / kRowLines; token < piece.end_token; token += kStorers / kRowLines)
      if (pair < out.pairs()) prefetch_line(out.residual + token * out.residual_stride + pair);
  }

  // A thread takes four pairs of every few tokens, with kAtOnce of their residuals in flight.
  template <int kThreads, int kAtOnce>
  DEVICE void store(const Output& out, const Piece& piece, int thread) const {
    static_assert(kThreads % kRowVectors == 0);
    constexpr int kStep = kThreads / kRowVectors;
    const int vector = thread % kRowVectors, pair = piece.first_tile * 8 + vector * 4;
    const int tokens = piece.end_token - piece.first_token;
    if (pair >= out.pairs()) return;
    u32 bias[4];
#pragma unroll
    for (int w = 0; w < 4; ++w) bias[w] = out.bias ? out.bias[pair + w] : kNothing;
    const i64 own_token = piece.first_token + thread / kRowVectors;
    const u32* from = out.residual + own_token * out.residual_stride + pair;
    T* to = out.y + own_token * out.width + pair * (Output::kGate ? 1 : 2);
#pragma unroll 1
    for (int first = thread / kRowVectors; first < tokens; first += kAtOnce * kStep) {
      Vector residuals[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce && Output::kResidual; ++i, from += kStep * out.residual_stride)
        residuals[i] = load_if(out.residual && first + i * kStep < tokens, reinterpret_cast<const Vector*>(from),
                               {{kNothing, kNothing, kNothing, kNothing}});
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, to += kStep * i64(out.width)) {
        const int token = first + i * kStep;
        Vector values = tile_[smaller(token, kTokens - 1)][place(token, vector)];
#pragma unroll
        for (int w = 0; w < 4; ++w)
          values.word[w] = Output::of_rounded(values.word[w], {bias[w], residuals[i].word[w]});
        if constexpr (Output::kGate == kNoGate) {
          store_if(token < tokens, reinterpret_cast<Vector*>(to), values);
        } else {
          const auto join = [&](int w) { return float_of(pick_bytes(values.word[w], values.word[w + 1], 0x5410)); };
          store_if(token < tokens, reinterpret_cast<float*>(to), join(0), join(2));
        }
      }
    }
  }

  Vector tile_[kTokens][kRowVectors];  // pairs of packed rows
  Barrier full_, empty_;
};

#else

// The multiplying warps store their own sums.
struct WayOut {
  DEVICE void open() {}
  DEVICE void put(const Work& work, const Piece& piece, int, const Sums& sums, int warp, int lane) {
    work.write(piece, sums, warp, lane);
  }
  DEVICE void store_pieces(const Work&) {}
  DEVICE void store_last(const Work&, int) {}
};

#endif
