// How the exact rows (recent.cuh) reach the decode kernel's registers.
//
// They go in strips of 16 positions, counted from the end of the first rows. Strip s belongs to warp s mod the number
// of warps. After those, the last warp but one takes the strip that holds the query's own position, and the last warp
// the first rows: these two are the last to get packed rows. So the order of every sum follows from positions alone.
//
// A trip to memory takes longer than a strip's arithmetic, so a step of one token makes its trips before the wait.
// With RECENT = 128 and 8 warps, at position 200:
//
//   positions   0..3            73..83   84..99  ...  180..195   196..200
//   strip       -1              4        5            11         12
//   warp        7               4        5            3          6
//   waits in    shared memory   registers ...................    shared memory, where the step's own row joins it
#pragma once

#include "packed/fragments.cuh"
#include "packed/recent.cuh"

namespace packed {

constexpr int kExactStrip = 16, kFirstRows = -1;

// A lane takes a quarter of a key's channels and an eighth of a value's, in pieces (fragments.cuh).
constexpr int kKeyCodes = kPieceCodes<Keys>, kKeyPieces = kPadded / 4 / kKeyCodes;
constexpr int kValueCodes = smaller(kPieceCodes<Values>, kPadded / 8), kValuePieces = kPadded / 8 / kValueCodes;

// Which pieces, so that the lanes' loads seldom meet in a bank.
DEVICE int key_piece(int t, int i) { return Keys::kHeader == 2 ? t * kKeyPieces + i : t + 4 * i; }
DEVICE int value_piece(int g, int i) { return g + 8 * i; }

// The positions of a strip.
DEVICE Range exact_strip(int strip) {
  return {larger(kFirst + strip * kExactStrip, 0), kFirst + (strip + 1) * kExactStrip};
}
DEVICE int strip_of(int position) { return (position + kExactStrip - kFirst) / kExactStrip - 1; }

// A strip as it comes from memory. It is four runs of four rows. Lane 4 g + t has every fourth vector, from vector t
// on, of the keys of half g / 4 of run g % 4; and its pieces of the values of run t.
struct LoadedStrip {
  // Whether a warp has the registers for all of it. Its parts are the keys (0) and the halves of the values (1 and 2).
  static constexpr bool kFits = kPadded <= 128;
  static constexpr int kParts = 3, kKeyVectors = kPadded / 32;
  Vector keys[2][kKeyVectors];
  Pack<u32, kValueCodes / 2> values[2][2][kValuePieces];

  DEVICE static int key_row(int odd, int lane) { return value_row(lane / 16, odd, lane / 4); }
  DEVICE static int value_row(int half, int odd, int lane) { return lane % 4 * 4 + 2 * half + odd; }
  DEVICE static bool has(Range parts, int part) { return part >= parts.begin && part < parts.end; }

  // `rows` gives the row at a position, of which `first` is the strip's first.
  template <class Rows>
  DEVICE void load(Rows rows, int first, Range parts, int lane) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      if (!has(parts, 0)) continue;
      const Vector* own = reinterpret_cast<const Vector*>(rows(first + key_row(odd, lane)).sides[0]) + lane % 4;
#pragma unroll
      for (int i = 0; i < kKeyVectors; ++i) keys[odd][i] = own[4 * i];
    }
#pragma unroll
    for (int i = 0; i < 4 * kValuePieces; ++i) {
      const int half = i % 2, odd = i / 2 % 2, piece = i / 4;
      if (!has(parts, 1 + half)) continue;
      const f16* row = rows(first + value_row(half, odd, lane)).sides[1];
      values[half][odd][piece] = reinterpret_cast<const Pack<u32, kValueCodes / 2>*>(row)[value_piece(lane / 4, piece)];
    }
  }
};

// Whether a phase gets each warp's first strip through the step's ring. A run then lies together in the exact rows.
constexpr bool kSendsStrips = kHasRecent && LoadedStrip::kFits && kRingRows % 4 == 0;

// The same as the left operands of its products.
struct ExactStrip {
  u32 keys[LoadedStrip::kKeyVectors][2][4];
  u32 values[2][kValuePieces][kValueCodes / 4][4];

  // A row outside `held` may be junk, which a weight of zero would not hide, so it is cleared. Keys need no clearing,
  // but that instruction also puts a word into the register where its product wants it.
  DEVICE void take(const LoadedStrip& from, int strip, Range held, Range parts, int lane) {
    const int first = exact_strip(strip).begin;
    // All ones for a row that is held.
    const auto mask = [&](int index) { return ((held.begin - 1 - first - index) & (first + index - held.end)) >> 31; };
#pragma unroll
    for (int i = 0; i < 2 * LoadedStrip::kKeyVectors; ++i) {
      const int odd = i % 2, vector = i / 2;
      if (!from.has(parts, 0)) continue;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        keys[vector][j / 2][j % 2 * 2 + odd] = from.keys[odd][vector].word[j] & mask(from.key_row(odd, lane));
    }
#pragma unroll
    for (int i = 0; i < 4 * kValuePieces; ++i) {
      const int half = i % 2, odd = i / 2 % 2, piece = i / 4;
      if (!from.has(parts, 1 + half)) continue;
#pragma unroll
      for (int j = 0; j < kValueCodes / 2; ++j)
        values[half][piece][j / 2][2 * odd + j % 2] =
            from.values[half][odd][piece].at[j] & mask(from.value_row(half, odd, lane));
    }
  }
};

// The first rows and the newest strip of a step of one token, in shared memory.
class StagedRows {
 public:
  DEVICE ExactRow& operator[](int position) { return rows_[index_of(position)].row; }
  DEVICE const ExactRow& operator[](int position) const { return rows_[index_of(position)].row; }

  // The block starts copying those before the step's own position, as one group of copies.
  DEVICE void request(const ExactRows& from, int own_position) {
    constexpr int kVectors = sizeof(ExactRow) / sizeof(Vector);
    const int newest = larger(exact_strip(strip_of(own_position)).begin, kFirst);
#pragma unroll 1
    for (int i = threadIdx.x; i < kRows * kVectors; i += block_threads()) {
      const int index = i / kVectors, position = index < kFirst ? index : newest + index - kFirst;
      if (position < own_position)
        copy_async(reinterpret_cast<Vector*>(rows_ + index) + i % kVectors,
                   reinterpret_cast<const Vector*>(&from.earlier(position)) + i % kVectors);
    }
    commit_copies();
  }

 private:
  static constexpr int kRows = kFirst + kExactStrip;

  DEVICE static int index_of(int position) {
    return position < kFirst ? position : kFirst + u32(position - kFirst) % kExactStrip;
  }

  // The odd length keeps rows in different banks.
  struct {
    ExactRow row;
    Vector padding;
  } rows_[kRows];
};

}  // namespace packed
