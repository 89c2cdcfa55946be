// PlainHead's interface for gated attention: the norm of rms.cuh and the rotation of rotary.cu, with their bits.
#pragma once

#include "attention/problem.cuh"
#include "common/activation.cuh"
#include "norm/rms.cuh"
#include "rotary/sections.cuh"

namespace attention {

// kSections: how many angles follow each of the three rows of positions. The tables are in fp32.
template <class T, int kHead, int kRotary, bool kSectionsInterleaved, int... kSections>
class GatedHead {
  static constexpr int kAngles = kRotary / 2, kHalfLanes = kAngles / kChunk;
  static_assert(kHead <= kWarp * kChunk && kAngles % kChunk == 0);

 public:
  static constexpr bool kGated = true;
  // Each query head is followed by its gate.
  static constexpr int kQuerySpacing = 2 * kHead;

  // A lane holds eight neighbouring channels.
  struct Lanes {
    Vector chunk;

    template <class Read = PlainRead>
    DEVICE static Lanes load(const T* from, int lane, Read&& read = {}) {
      return {lane < kHead / kChunk ? read(reinterpret_cast<const Vector*>(from) + lane) : Vector{}};
    }

    DEVICE void store(T* to, int lane) const {
      if (lane < kHead / kChunk) reinterpret_cast<Vector*>(to)[lane] = chunk;
    }

    template <class Visit>
    DEVICE void each_pair(int lane, Visit visit) const {
      if (lane >= kHead / kChunk) return;
#pragma unroll
      for (int w = 0; w < 4; ++w) visit(4 * lane + w, chunk.word[w]);
    }

    DEVICE Lanes sigmoids() const {
      Chunk open = Chunk::of<T>(chunk);
#pragma unroll
      for (float& gate : open.at) gate = sigmoid(gate);
      return {open.packed<T>()};
    }
  };

  DEVICE GatedHead(const HeadConstants<T>& constants, i64 row, int, int lane)
      : q_gain_(Lanes::load(constants.q_gain, lane)),
        k_gain_(Lanes::load(constants.k_gain, lane)),
        epsilon_(constants.epsilon) {
    const int sections[3] = {kSections...};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const int angle = lane % kHalfLanes * kChunk + i;
      const int section = section_of(sections, kSectionsInterleaved, angle);
      const i64 at = constants.positions[section * constants.positions_stride + row] * kAngles + angle;
      cos_.at[i] = reinterpret_cast<const float*>(constants.cos)[at];
      sin_.at[i] = reinterpret_cast<const float*>(constants.sin)[at];
    }
  }

  DEVICE void apply(Lanes& x, bool is_key, int lane) const {
    // Each half of the warp holds one slice of the norm.
    const Chunk given = Chunk::of<T>(x.chunk);
    float sum = given.add_squares(0.f);
#pragma unroll
    for (int distance = kWarp / 4; distance; distance /= 2) sum += shuffle_xor(sum, distance);
    const float factor = fast_rsqrt(fmaf(sum + shuffle_xor(sum, kWarp / 2), 1.f / kHead, epsilon_));
    const Chunk normed = given.normalized(factor, Chunk::of<T>(is_key ? k_gain_.chunk : q_gain_.chunk));
    x.chunk = normed.packed<T>();

    const bool second = lane >= kHalfLanes;
    Vector partner;
#pragma unroll
    for (int w = 0; w < 4; ++w)
      partner.word[w] = shuffle(x.chunk.word[w], second ? lane - kHalfLanes : lane + kHalfLanes);
    Chunk turned = Chunk::of<T>(x.chunk);
    const Chunk other = Chunk::of<T>(partner);
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      turned.at[i] = fmaf(turned.at[i], cos_.at[i], (second ? other.at[i] : -other.at[i]) * sin_.at[i]);
    if (lane < 2 * kHalfLanes) x.chunk = turned.packed<T>();
  }

 private:
  Lanes q_gain_, k_gain_;
  Chunk cos_, sin_;
  float epsilon_;
};

}  // namespace attention
