// The norm and rotation of one head's vector by one warp. Each of the two rounds to T, as a separate node would.
#pragma once

#include "attention/problem.cuh"

namespace attention {

// An object holds what one token's heads need. kRotary is the number of rotated channels: a multiple of 16, or 0.
template <class T, int kHead, bool kQkNorm, int kRotary, bool kInterleaved>
class PlainHead {
  // A lane holds quads of channels: two words that make two whole rotation pairs.
  static constexpr int kRotatedQuads = kRotary / 4, kQuads = kHead / 4, kLaneQuads = (kQuads + kWarp - 1) / kWarp;

 public:
  static constexpr bool kGated = false;
  // From one query head to the next in the node's input.
  static constexpr int kQuerySpacing = kHead;

  // A lane's share of one head.
  struct Lanes {
    u32 words[kLaneQuads][2];

    DEVICE static int word_index(int quad, int which) {
      return !kInterleaved && quad < kRotatedQuads ? quad + which * kRotatedQuads : 2 * quad + which;
    }

    template <class Read = PlainRead>
    DEVICE static Lanes load(const T* from, int lane, Read&& read = {}) {
      Lanes vector;
#pragma unroll
      for (int i = 0; i < 2 * kLaneQuads; ++i) {
        const int quad = lane + i / 2 * kWarp;
        vector.words[i / 2][i % 2] =
            quad < kQuads ? read(reinterpret_cast<const u32*>(from) + word_index(quad, i % 2)) : 0;
      }
      return vector;
    }

    // Calls `visit` with the index and the bits of each pair of neighbouring channels that the lane holds.
    template <class Visit>
    DEVICE void each_pair(int lane, Visit visit) const {
#pragma unroll
      for (int i = 0; i < 2 * kLaneQuads; ++i) {
        const int quad = lane + i / 2 * kWarp;
        if (quad < kQuads) visit(word_index(quad, i % 2), words[i / 2][i % 2]);
      }
    }

    DEVICE void store(T* to, int lane) const {
      each_pair(lane, [&](int pair, u32 word) { reinterpret_cast<u32*>(to)[pair] = word; });
    }
  };

  // `row` counts tokens through the batch, and `cache_row` is where this one goes.
  DEVICE PlainHead(const HeadConstants<T>& constants, i64 row, int cache_row, int lane) : epsilon_(constants.epsilon) {
    if constexpr (kQkNorm) {
      q_gain_ = Lanes::load(constants.q_gain, lane);
      k_gain_ = Lanes::load(constants.k_gain, lane);
    }
    if constexpr (kRotatedQuads > 0) {
      const i64 position = constants.positions ? constants.positions[row] : cache_row;
#pragma unroll
      for (int i = 0; i < kLaneQuads; ++i) {
        const i64 at = position * kRotatedQuads + smaller(lane + i * kWarp, kRotatedQuads - 1);
        cos_[i] = reinterpret_cast<const u32*>(constants.cos)[at];
        sin_[i] = reinterpret_cast<const u32*>(constants.sin)[at];
      }
    }
  }

  DEVICE void apply(Lanes& x, bool is_key, int lane) const {
    if constexpr (kQkNorm) normalize(x, is_key);
    if constexpr (kRotatedQuads > 0) {
#pragma unroll
      for (int i = 0; i < kLaneQuads; ++i)
        if (lane + i * kWarp < kRotatedQuads) rotate(x.words[i], cos_[i], sin_[i]);
    }
  }

  // The steps of that, for a kernel that holds heads in another way.
  DEVICE static float add_squares(float sum, u32 word) {
    return fmaf(high_of<T>(word), high_of<T>(word), fmaf(low_of<T>(word), low_of<T>(word), sum));
  }
  DEVICE static float factor_for(float squares, float epsilon) {
    return fast_rsqrt(fmaf(squares, 1.f / kHead, epsilon));
  }
  DEVICE static void scale(u32& word, float factor, u32 gain) {
    word = pack_pair<T>(low_of<T>(word) * factor * low_of<T>(gain), high_of<T>(word) * factor * high_of<T>(gain));
  }
  DEVICE static void rotate(u32 (&quad)[2], u32 cos, u32 sin) {
    const float x[4] = {low_of<T>(quad[0]), high_of<T>(quad[0]), low_of<T>(quad[1]), high_of<T>(quad[1])};
    const Float2 first = turn(x[0], x[kInterleaved ? 1 : 2], low_of<T>(cos), low_of<T>(sin));
    const Float2 second = turn(x[kInterleaved ? 2 : 1], x[3], high_of<T>(cos), high_of<T>(sin));
    quad[0] = pack_pair<T>(first.x, kInterleaved ? first.y : second.x);
    quad[1] = pack_pair<T>(kInterleaved ? second.x : first.y, second.y);
  }

 private:
  DEVICE void normalize(Lanes& x, bool is_key) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2 * kLaneQuads; ++i) sum = add_squares(sum, x.words[i / 2][i % 2]);
    const float factor = factor_for(warp_sum(sum), epsilon_);
#pragma unroll
    for (int i = 0; i < 2 * kLaneQuads; ++i)
      scale(x.words[i / 2][i % 2], factor, is_key ? k_gain_.words[i / 2][i % 2] : q_gain_.words[i / 2][i % 2]);
  }

  DEVICE static Float2 turn(float a, float b, float cos, float sin) {
    return {fmaf(a, cos, -(b * sin)), fmaf(a, sin, b * cos)};
  }

  Lanes q_gain_, k_gain_;
  u32 cos_[kLaneQuads], sin_[kLaneQuads];
  float epsilon_;
};

}  // namespace attention
