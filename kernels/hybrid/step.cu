// The middle of a gated DeltaNet layer for one token a sequence: convolution, unit length, gates, recurrence and gated
// norm. It has the roundings and the orders of sums of the separate kernels. Heads have 128 channels.
//
// Parameters: those of step_head.cuh; SHARED_BUDGET, the bytes that a block may take; SHARES_SM, as in linear/gemv.cu.
//
// A block takes a range of heads, in rounds of four. Four warps prepare each head of a round, the whole block renews
// their states one after another, and a warp for each head applies the norm. Both states may be updated in place.
//
// Early reads: both pasts, and the table.
#include "common/slices.cuh"
#include "hybrid/step_head.cuh"
#include "hybrid/step_state.cuh"

using namespace delta;
using Params = StepArguments;

constexpr int kRound = kThreads / kWarp / kRoles;
constexpr int kStages = (SHARED_BUDGET - sizeof(Head[kRound]) - sizeof(float[kSize])) / sizeof(Piece);

struct Shared {
  Piece pieces[kStages];
  Head heads[kRound];
  float gain[kSize];
};

// Advances the columns of a piece.
DEVICE void advance(Piece& piece, Head& head, int first_column, float scale) {
  PieceSlab slab(piece);
  advance(slab, head, first_column + own_column(), scale);
  if (!head.faulted) slab.store(piece);
}

// Writes zeros to the rows that belong to no sequence. Every thread of the launch takes part.
DEVICE void clear_padding(const Params& p) {
  const int first = p.totals->rows * HEADS * kSize + blockIdx.x * kThreads + threadIdx.x;
#pragma unroll 1
  for (int at = first; at < p.count * kSize; at += gridDim.x * kThreads) p.out[at] = T{};
}

NIBBLE_SHARED_BYTES(sizeof(Shared));

NIBBLE_KERNEL(kThreads, SHARES_SM ? 2 : 1) {
  release_next();
  preload(p);
  const u32 started = nanoseconds();
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  const Range own = share(POOLED ? p.totals->rows * HEADS : p.count, gridDim.x, blockIdx.x);
  if (!own.size()) {
    await_previous();
    if (POOLED) clear_padding(p);
    if (SHARES_SM) hold_place(started);
    return;
  }
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  // Pieces are counted through the step's heads.
  const auto request = [&](int piece) {
    if (piece < own.end * kHeadPieces) {
      constexpr u32 kStatePieces = HEADS * kHeadPieces;
      const u32 counted = POOLED ? opaque(piece) : piece;
      const int past = past_of(p, counted / kStatePieces);
      const int place = POOLED ? larger(past, 0) * kStatePieces + counted % kStatePieces : piece;
      request_piece(p.states, shared.pieces[piece % kStages], place, !POOLED || past >= 0);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) request(own.begin * kHeadPieces + stage);
  if (threadIdx.x >= kThreads - kSize) shared.gain[threadIdx.x % kSize] = to_float(p.gain[threadIdx.x % kSize]);

#pragma unroll 1
  for (int first = own.begin; first < own.end; first += kRound) {
    const int end = smaller(first + kRound, own.end), index = first + warp / kRoles;
    const auto task = [&] { return Task(p, opaque(index), Role(warp % kRoles), lane); };
    if (first > own.begin) sync_block();
    BetweenLaunches link;
    if (index < end) task().prepare(shared.heads[warp / kRoles], link);
    u32 earlier_readers = 0;
#pragma unroll 1
    for (int at = first * kHeadPieces; at < end * kHeadPieces; ++at) {
      Piece& piece = shared.pieces[at % kStages];
      await_copies<kStages - 1>();
      sync_block();
      if (at == first * kHeadPieces && index < end) earlier_readers = task().count_reader();
      Head& head = shared.heads[at / kHeadPieces - first];
      advance(piece, head, at % kHeadPieces * kPieceColumns, p.scale);
      sync_block();
      if (writes_state(head.faulted))
        write_piece(p.states, piece, POOLED ? head.present * kHeadPieces + at % kHeadPieces : at);
      request(at + kStages);
    }
    if (index < end) task().finish<BetweenLaunches>(shared.heads[warp / kRoles], shared.gain, earlier_readers);
  }
  if (POOLED) await_previous(), clear_padding(p);
}
