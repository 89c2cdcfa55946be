// The rows of a packed cache, as docs/kv-cache.md defines them. Stored models depend on every number here.
//
// Parameters: ELEMENT, HEAD, LAYOUT; KEY_BITS and VALUE_BITS, the size of a code.
// Inside the kernels a level is sqrt(P) times the documented one, so that the turbo levels are those of a standard
// normal. A query is divided by sqrt(P) to match.
#pragma once

#include "packed/rotation.cuh"

namespace packed {

template <int kCodeBits>
struct Format {
  static constexpr int kBits = kCodeBits, kHeader = kBits < 4 ? 2 : 4, kBytes = kHeader + kPadded * kBits / 8;
  static constexpr bool kTurbo = kBits < 8;
  // turbo3 keeps the top bits of its codes apart, behind the low ones.
  static constexpr int kLowBits = kBits == 3 ? 2 : kBits, kTopBitsAt = kHeader + kPadded * kLowBits / 8;
  // The first code whose level is not negative.
  static constexpr int kMiddle = 1 << (kBits - 1);
  // What `value` is multiplied by to give a level.
  static constexpr float kStep = kTurbo ? 1.f : kRootOfPadded / 127;

  // The positive turbo levels, ascending.
  DEVICE static constexpr float centroid(int i) {
    constexpr float kTwo[] = {0.4527800f, 1.5104176f}, kThree[] = {0.2450942f, 0.7560053f, 1.3439093f, 2.1519457f};
    constexpr float kFour[] = {0.1283950f, 0.3880483f, 0.6567591f, 0.9423405f,
                               1.2562312f, 1.6180464f, 2.0690172f, 2.7325896f};
    return kBits == 2 ? kTwo[i % 2] : kBits == 3 ? kThree[i % 4] : kFour[i % 8];
  }

  DEVICE static float value(int code) {
    if constexpr (!kTurbo) return code - kMiddle;
    const int rank = code < kMiddle ? kMiddle - 1 - code : code - kMiddle;
    float size = centroid(0);
#pragma unroll
    for (int i = 1; i < (kTurbo ? kMiddle : 0); ++i) size = rank == i ? centroid(i) : size;
    return code < kMiddle ? -size : size;
  }

  DEVICE static float scale(const u8* row) { return to_float(*reinterpret_cast<const f16*>(row)); }

  DEVICE static int code(const u8* row, int channel) {
    const int bit = channel * kLowBits, low = row[kHeader + bit / 8] >> bit % 8 & ((1 << kLowBits) - 1);
    return kBits == 3 ? low | (row[kTopBitsAt + channel / 8] >> channel % 8 & 1) << 2 : low;
  }

  // `index` is as `Problem::row_index` gives it.
  DEVICE static u8* row(T* cache, i64 index) { return reinterpret_cast<u8*>(cache) + index * kBytes; }
};

using Keys = Format<KEY_BITS>;
using Values = Format<VALUE_BITS>;

}  // namespace packed
