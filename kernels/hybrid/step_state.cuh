// How step.cu moves states of 128 x 128: from global memory to a ring in shared memory, to registers, and back.
//
// A piece is the columns of one state that make 32 KiB. Eight lanes share a word's worth of columns.
#pragma once

#include "hybrid/step_head.cuh"

namespace delta {

constexpr int kThreads = 512;
constexpr int kColumns = kWordColumns, kPieceColumns = kThreads / kParts * kColumns;
constexpr int kHeadPieces = kRows / kPieceColumns, kRowChunks = 16;

DEVICE int own_column() { return threadIdx.x / kParts * kColumns; }

struct Piece {
  Vector chunks[kRows * kRowChunks];

  // Where rows are contiguous, their chunks are permuted so that the eight parts use different banks.
  DEVICE static int place(int row, int chunk) {
    return row * kRowChunks + (VALUE_MAJOR ? chunk : chunk ^ (row / kQuad % kParts));
  }
};

// A thread requests and writes the same chunks, so the block need not meet between a write and the next request.
template <class Visit>
DEVICE void each_chunk(int index, Visit visit) {
  constexpr int kAbreast = VALUE_MAJOR ? 1 : kHeadPieces, kStep = kThreads / kRowChunks;
  const int row = threadIdx.x / kRowChunks, chunk = threadIdx.x % kRowChunks, place = Piece::place(row, chunk);
  const i64 first = ((i64(index / kAbreast) * kRows + row) * kAbreast + index % kAbreast) * kRowChunks + chunk;
#pragma unroll
  for (int i = 0; i < kRows / kStep; ++i) visit(place + i * kThreads, first + i * kThreads * kAbreast);
}

// Gives zeros unless the piece `exists`.
DEVICE void request_piece(const States& states, Piece& piece, int index, bool exists) {
  each_chunk(index, [&](int place, i64 offset) { copy_async(piece.chunks + place, states.past + offset, exists); });
}
DEVICE void write_piece(const States& states, const Piece& piece, int index) {
  each_chunk(index, [&](int place, i64 offset) { states.present[offset] = piece.chunks[place]; });
}

// A thread's part of a piece.
class PieceSlab : public Slab<kColumns> {
 public:
  DEVICE explicit PieceSlab(Piece& piece) {
    each_word(piece, [](const u32& word, Columns<kColumns>& row) { unpack(word, row.at); });
  }
  DEVICE void store(Piece& piece) {
    each_word(piece, [](u32& word, const Columns<kColumns>& row) { word = pack(row.at); });
  }

 private:
  template <class Visit>
  DEVICE void each_word(Piece& piece, Visit visit) {
    const int word = threadIdx.x / kParts;
    Vector* first = piece.chunks + (VALUE_MAJOR ? word * kRowGroups * kParts + own_part()
                                                : Piece::place(own_part() * kQuad, word / 4));
#pragma unroll
    for (int g = 0; g < kRowGroups; ++g) {
#pragma unroll
      for (int r = 0; r < kQuad; ++r)
        visit(VALUE_MAJOR ? first[g * kParts].word[r] : first[(g * kParts * kQuad + r) * kRowChunks].word[word % 4],
              rows[g][r]);
    }
  }
};

}  // namespace delta
