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

// A strip as the left operands of its products. Lane 4 g + t has its pieces of the keys of rows g and g + 8, and of the
// values of rows t + 4 half and t + 4 half + 8.
struct ExactStrip {
  // Whether a warp has the registers for all of it.
  static constexpr bool kFits = kPadded <= 128;
  static constexpr int kParts = 3;
  using KeyPairs = Pack<u32, kKeyCodes / 2>;
  using ValuePairs = Pack<u32, kValueCodes / 2>;
  u32 keys[kKeyPieces][kKeyCodes / 4][4];
  u32 values[2][kValuePieces][kValueCodes / 4][4];

  // `rows` gives the row at a position. One outside `held` may be junk, which a weight of zero would not hide, so it is
  // cleared. Keys need no clearing, but that instruction also puts a word into the register where its product wants it.
  // `parts` are the keys (0) and the halves of the values (1 and 2).
  template <class Rows>
  DEVICE void load(Rows rows, int strip, Range held, Range parts, int lane) {
    const int first = exact_strip(strip).begin, g = lane / 4, t = lane % 4;
    // All ones for a row that is held.
    const auto mask = [&](int index) { return ((held.begin - 1 - first - index) & (first + index - held.end)) >> 31; };
#pragma unroll
    for (int i = 0; i < 2 * kKeyPieces; ++i) {
      const int odd = i % 2, piece = i / 2, index = g + 8 * odd;
      if (parts.begin > 0) continue;
      const KeyPairs pairs = reinterpret_cast<const KeyPairs*>(rows(first + index).sides[0])[key_piece(t, piece)];
#pragma unroll
      for (int j = 0; j < kKeyCodes / 2; ++j) keys[piece][j / 2][j % 2 * 2 + odd] = pairs.at[j] & mask(index);
    }
#pragma unroll
    for (int i = 0; i < 4 * kValuePieces; ++i) {
      const int half = i % 2, odd = i / 2 % 2, piece = i / 4, index = t + 4 * half + 8 * odd;
      if (u32(1 + half - parts.begin) >= u32(parts.size())) continue;
      const ValuePairs pairs = reinterpret_cast<const ValuePairs*>(rows(first + index).sides[1])[value_piece(g, piece)];
#pragma unroll
      for (int j = 0; j < kValueCodes / 2; ++j) values[half][piece][j / 2][2 * odd + j % 2] = pairs.at[j] & mask(index);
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
    for (int i = threadIdx.x; i < kRows * kVectors; i += blockDim.x) {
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
