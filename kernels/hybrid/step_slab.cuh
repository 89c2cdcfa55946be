// A thread's part of a state of 128 x 128, in registers. Eight neighbouring lanes share some columns, and hold the rows
// that they do in recurrence.cu: part p has rows 32 g + 4 p to 32 g + 4 p + 3.
//
// Parameters: STATE; VALUE_MAJOR, in fp32 only.
#pragma once

#include "common/pairs.cuh"

namespace delta {

using S = STATE;

constexpr int kRows = 128, kParts = 8, kQuad = 4, kRowGroups = kRows / (kParts * kQuad);
constexpr int kWordColumns = sizeof(u32) / sizeof(S);
static_assert(!VALUE_MAJOR || kWordColumns == 1);

DEVICE int own_part() { return threadIdx.x % kParts; }

// Between a word of the state and its columns.
template <class V = S>
DEVICE void unpack(u32 word, float* columns) {
  if constexpr (kSame<V, f32>) {
    columns[0] = float_of(word);
  } else {
    columns[0] = low_of<V>(word), columns[1] = high_of<V>(word);
  }
}
template <class V = S>
DEVICE u32 pack(const float* columns) {
  if constexpr (kSame<V, f32>) {
    return bits_of(columns[0]);
  } else {
    return pack_pair<V>(columns[0], columns[1]);
  }
}

template <int kColumns>
struct Columns {
  float at[kColumns];
};

template <int kColumns>
struct Slab {
  Columns<kColumns> rows[kRowGroups][kQuad];

  // Calls visit(element, its row's entry of `vector`, column).
  template <class Visit>
  DEVICE void each(const float* vector, Visit visit) {
#pragma unroll
    for (int g = 0; g < kRowGroups; ++g) {
      const Float4 quad = reinterpret_cast<const Float4*>(vector)[g * kParts + own_part()];
#pragma unroll
      for (int i = 0; i < kQuad * kColumns; ++i)
        visit(rows[g][i / kColumns].at[i % kColumns], quad.at[i / kColumns], i % kColumns);
    }
  }

  // Its columns' entries of S'vector.
  DEVICE Columns<kColumns> times(const float* vector) {
    Columns<kColumns> sums = {};
    each(vector, [&](float s, float x, int c) { sums.at[c] = fmaf(s, x, sums.at[c]); });
#pragma unroll
    for (int distance = kParts / 2; distance; distance /= 2) {
#pragma unroll
      for (float& sum : sums.at) sum += shuffle_xor(sum, distance);
    }
    return sums;
  }
};

}  // namespace delta
