// One padded head in fp32, spread over a warp in runs of consecutive channels, and its rotation. Stored models depend
// on the signs.
#pragma once

#include "attention/problem.cuh"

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
struct alignas(smaller<int>(kLaneChannels * sizeof(V), 16)) Stored {
  V at[kLaneChannels];
};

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

  // Stores the first `count` channels times `factor`.
  template <class V>
  DEVICE void store(V* to, int count, float factor, int lane) const {
    Stored<V> stored;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) stored.at[i] = from_float<V>(saturated<V>(at[i] * factor));
    if (lane * kLaneChannels < count) reinterpret_cast<Stored<V>*>(to)[lane] = stored;
  }

  DEVICE float squared_norm() const {
    float sum = 0;
#pragma unroll
    for (const float x : at) sum = fmaf(x, x, sum);
    return warp_sum(sum);
  }

  // Multiplies by sqrt(P) R.
  DEVICE void rotate(int lane) { flip(0, lane), transform(lane), flip(1, lane); }
  // Multiplies by the transpose of that.
  DEVICE void rotate_back(int lane) { flip(1, lane), transform(lane), flip(0, lane); }

 private:
  // Multiplies by D1 (0) or D2 (1).
  DEVICE void flip(int diagonal, int lane) {
    const int first = lane * kLaneChannels % kPadded;
    const bool high = first & 64;
    const u64 a = high ? 0x49f250a9a4c63bbb : 0x42f85949e46a0359, b = high ? 0xbea56562b7a5357a : 0x3f628fdc16acee90;
    const u32 signs = (first / 128 == diagonal ? a : b) >> first % 64;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) at[i] = float_of(bits_of(at[i]) ^ (signs << (31 - i) & 0x80000000));
  }

  // The Walsh-Hadamard butterflies: inside the lane, then between lanes.
  DEVICE void transform(int lane) {
#pragma unroll
    for (int distance = 1; distance < kLaneChannels; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        if (i & distance) continue;
        const float a = at[i], b = at[i + distance];
        at[i] = a + b, at[i + distance] = a - b;
      }
    }
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const float sign = lane & distance ? -1.f : 1.f;
#pragma unroll
      for (float& x : at) x = fmaf(x, sign, shuffle_xor(x, distance));
    }
  }
};
