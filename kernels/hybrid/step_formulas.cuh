// What step.cu does around the recurrence, in each of the ways that exports spell it.
//
// Parameters: UNIT; LOOSE_NORM; GATE, the type in which the recurrence gets its gates; GATE_MATH, that of the decay's
// intermediates; RATE and BIAS, those of its constants; LOG_RATE.
#pragma once

#include "hybrid/formulas.cuh"

using T = ELEMENT;

namespace delta {

constexpr int kSize = 128, kGroups = kSize / kWarp;

// A head in one warp: a lane holds every 32nd channel.
struct Lanes {
  float at[kGroups];

  DEVICE float squares() const {
    float sum = 0.f;
#pragma unroll
    for (const float x : at) sum = fmaf(x, x, sum);
    return warp_sum(sum);
  }
};

// The sum of a head's squares where a lane takes eight neighbours, as in rms.cuh (kFused) and reduce.cu.
template <bool kFused>
DEVICE float chunked_squares(const float* head, int lane) {
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float x = lane < kSize / 8 ? head[lane * 8 + i] : 0.f;
    sum = kFused ? fmaf(x, x, sum) : sum + x * x;
  }
  return warp_sum(sum);
}

// `room` is shared memory for a head.
DEVICE Lanes unit_length(Lanes x, float factor, float* room, int lane) {
  constexpr bool kChunked = Unit::UNIT == Unit::Divided;
  if constexpr (kChunked) {
#pragma unroll
    for (int g = 0; g < kGroups; ++g) room[g * kWarp + lane] = x.at[g];
    sync_warp();
  }
  const float squares = kChunked ? chunked_squares<false>(room, lane) : x.squares();
  if (kChunked) sync_warp();
#pragma unroll
  for (float& y : x.at) y = unit_element<Unit::UNIT, T>(y, squares, factor);
  return x;
}

DEVICE float decay_rate(float given) { return LOG_RATE ? -rounded<GATE_MATH>(expf(given)) : given; }

DEVICE float decay_of(float a, float bias, float rate) {
  const float soft = rounded<GATE_MATH>(softplus(rounded<GATE_MATH>(a + bias)));
  return expf(rounded<GATE>(rate * soft));
}

// GatedRMSNorm; or with LOOSE_NORM, an RMS norm and a product in fp32. `gate` has had its SiLU.
DEVICE Lanes gated_norm(const float* head, const float* gain, const float* gate, float epsilon, int lane) {
  Lanes x;
#pragma unroll
  for (int g = 0; g < kGroups; ++g) x.at[g] = head[g * kWarp + lane];
  const float measure = LOOSE_NORM ? fast_rsqrt(fmaf(chunked_squares<true>(head, lane), 1.f / kSize, epsilon))
                                   : sqrtf(x.squares() / kSize + epsilon);
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    const int at = g * kWarp + lane;
    x.at[g] =
        (LOOSE_NORM ? rounded<T>(x.at[g] * measure * gain[at]) : over_norm(x.at[g], measure) * gain[at]) * gate[at];
  }
  return x;
}

}  // namespace delta
