// head.cuh's interface for gated attention: the norm of rms.cuh and the rotation of rotary.cu, with their bits.
//
// Parameters: ROTARY; GATED, the number of angles that follow each of the three rows of positions;
// SECTIONS_INTERLEAVED. The tables are in fp32. A lane holds eight neighbouring channels, of 256 at most.
#pragma once

#include "attention/problem.cuh"
#include "norm/rms.cuh"
#include "rotary/sections.cuh"

constexpr int kAngles = ROTARY / 2, kHalfLanes = kAngles / kChunk;
static_assert(kHead <= kWarp * kChunk && kAngles % kChunk == 0);

struct HeadVector {
  Vector chunk;

  DEVICE static HeadVector load(const T* from, int lane) {
    return {lane < kHead / kChunk ? reinterpret_cast<const Vector*>(from)[lane] : Vector{}};
  }

  DEVICE void store(T* to, int lane) const {
    if (lane < kHead / kChunk) reinterpret_cast<Vector*>(to)[lane] = chunk;
  }
};

struct HeadTransform {
  HeadVector q_gain, k_gain;
  Chunk cos, sin;
  float epsilon;

  DEVICE HeadTransform(const HeadConstants& constants, i64 row, int, int lane)
      : q_gain(HeadVector::load(constants.q_gain, lane)),
        k_gain(HeadVector::load(constants.k_gain, lane)),
        epsilon(constants.epsilon) {
    const int sections[3] = {GATED};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const int angle = lane % kHalfLanes * kChunk + i;
      const int section = section_of(sections, SECTIONS_INTERLEAVED, angle);
      const i64 at = constants.positions[section * constants.positions_stride + row] * kAngles + angle;
      cos.at[i] = reinterpret_cast<const float*>(constants.cos)[at];
      sin.at[i] = reinterpret_cast<const float*>(constants.sin)[at];
    }
  }

  DEVICE void apply(HeadVector& x, bool is_key, int lane) const {
    // Each half of the warp holds one slice of the norm.
    float sum = Chunk::of<T>(x.chunk).add_squares(0.f);
#pragma unroll
    for (int distance = kWarp / 4; distance; distance /= 2) sum += shuffle_xor(sum, distance);
    const float factor = fast_rsqrt(fmaf(sum + shuffle_xor(sum, kWarp / 2), 1.f / kHead, epsilon));
    x.chunk = Chunk::of<T>(x.chunk).normalized(factor, Chunk::of<T>(is_key ? k_gain.chunk : q_gain.chunk)).packed<T>();

    const bool second = lane >= kHalfLanes;
    Vector partner;
#pragma unroll
    for (int w = 0; w < 4; ++w)
      partner.word[w] = shuffle(x.chunk.word[w], second ? lane - kHalfLanes : lane + kHalfLanes);
    Chunk turned = Chunk::of<T>(x.chunk);
    const Chunk other = Chunk::of<T>(partner);
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      turned.at[i] = fmaf(turned.at[i], cos.at[i], (second ? other.at[i] : -other.at[i]) * sin.at[i]);
    if (lane < 2 * kHalfLanes) x.chunk = turned.packed<T>();
  }
};
