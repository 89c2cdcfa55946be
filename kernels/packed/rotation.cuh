// One padded head in fp32, spread over a warp in runs of consecutive channels, and its rotation. Stored models depend
// on the signs.
#pragma once

#include "attention/variant.cuh"
#include "common/pack.cuh"

namespace packed {

constexpr int kPadded = kHead <= 64 ? 64 : kHead <= 128 ? 128 : 256;
constexpr float kRootOfPadded = kPadded == 64 ? 8.f : kPadded == 128 ? 11.3137085f : 16.f;
constexpr float kLargestHalf = 65504.f;
constexpr int kLaneChannels = kPadded / kWarp;

// Cuts a finite number to what a V can hold. Any other becomes NaN.
template <class V>
DEVICE float saturated(float x) {
  return kSame<V, f16> ? fmaxf(fminf(x, kLargestHalf), -kLargestHalf) + (x - x) : x;
}

// A lane's share of a head in memory.
template <class V>
using Stored = Pack<V, kLaneChannels>;

struct Channels {
  float at[kLaneChannels];

  // `from` has `count` channels, and the others are zero.
  template <class V>
  DEVICE static Channels load(const V* from, int count, int lane) {
    Stored<V> stored = {};
    if (lane * kLaneChannels < count) stored = reinterpret_cast<const Stored<V>*>(from)[lane];
    Channels x;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) x.at[i] = to_float(stored.at[i]);
    return x;
  }

  // Stores the first `count` channels times `factor`. kFits promises that they need not be saturated.
  template <bool kFits = false, class V>
  DEVICE void store(V* to, int count, float factor, int lane) const {
    Stored<V> stored;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i)
      stored.at[i] = from_float<V>(kFits ? at[i] * factor : saturated<V>(at[i] * factor));
    if (lane * kLaneChannels < count) reinterpret_cast<Stored<V>*>(to)[lane] = stored;
  }

  DEVICE float squared_norm() const {
    float sum = 0;
#pragma unroll
    for (const float x : at) sum = fmaf(x, x, sum);
    return warp_sum(sum);
  }
};

// A lane's part in multiplying by sqrt(P) R.
class Rotation {
 public:
  Rotation() = default;
  DEVICE explicit Rotation(int lane) {
    const int first = lane * kLaneChannels;
    const bool high = first & 64;
    const u64 a = high ? 0x49f250a9a4c63bbb : 0x42f85949e46a0359, b = high ? 0xbea56562b7a5357a : 0x3f628fdc16acee90;
#pragma unroll
    for (int diagonal = 0; diagonal < 2; ++diagonal) {
      const u32 bits = ((kPadded > 128 ? first / 128 : 0) == diagonal ? a : b) >> first % 64;
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) diagonals_[diagonal][i] = sign(bits >> i);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) partners_[round] = sign(lane >> round);
  }

  DEVICE void apply(Channels& x) const { flip(x, 0), transform(x), flip(x, 1); }
  DEVICE void apply_transposed(Channels& x) const { flip(x, 1), transform(x), flip(x, 0); }

 private:
  static constexpr int kRounds = 5;

  // -1 for an odd number, and otherwise 1.
  DEVICE static float sign(u32 bits) { return float_of(bits << 31 | 0x3f800000); }

  // Multiplies by D1 (0) or D2 (1).
  DEVICE void flip(Channels& x, int diagonal) const {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) x.at[i] *= diagonals_[diagonal][i];
  }

  // The Walsh-Hadamard butterflies: inside the lane, then between lanes.
  DEVICE void transform(Channels& x) const {
#pragma unroll
    for (int distance = 1; distance < kLaneChannels; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        if (i & distance) continue;
        const float a = x.at[i], b = x.at[i + distance];
        x.at[i] = a + b, x.at[i + distance] = a - b;
      }
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
#pragma unroll
      for (float& own : x.at) own = fmaf(own, partners_[round], shuffle_xor(own, 1 << round));
    }
  }

  float diagonals_[2][kLaneChannels], partners_[kRounds];
};

}  // namespace packed
