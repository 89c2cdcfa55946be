// One head's way from the node's input to a rotated query or a packed row, by one warp.
// Parameters: those of recent.cuh, and of variant.cuh for the head; CENTRED: the node has `key_mean` and `key_scale`.
#pragma once

#include "packed/recent.cuh"

namespace packed {

using Head = Variant::Head;
constexpr bool kCentred = CENTRED;

enum Role { kQuery, kKey, kValue };

struct Centring {
  const float* mean;  // both [KV heads, head size]
  const float* scale;
};

// Where a warp reorders a head's channels.
struct alignas(16) Staging {
  T channels[kHead];
};

// `row` counts tokens through the batch, and `head` the heads of its role.
DEVICE const T* head_at(const Projections<T>& in, Role role, i64 row, int head) {
  const T* heads = role == kQuery ? in.q : role == kKey ? in.k : in.v;
  const i64 stride = role == kQuery ? in.q_stride : role == kKey ? in.k_stride : in.v_stride;
  return heads + row * stride + head * (role == kQuery ? Head::kQuerySpacing : kHead);
}

// A head times sqrt(P) R.
class Rotated {
 public:
  DEVICE Rotated(const Channels& head, Role role, const Rotation& rotation, int lane) : lane_(lane), x_(head) {
    // Without branches, the rotation need not wait for the norm.
    if (role != kQuery || !kMayBeHuge) measure();
    rotation.apply(x_);
  }

  // Divided by P, a query is no larger than its largest channel was.
  template <class V>
  DEVICE void store_query(V* to) const {
    x_.store<kSame<V, T> && !kCentred>(to, kPadded, 1.f / kPadded, lane_);
  }

  // As one side of an `ExactRow`. A huge vector has been shrunk, and must still be cut to the largest fp16.
  DEVICE void store_exact(f16* to) const { x_.store(to, kPadded, (huge_ ? 0x1p60f : 1.f) / kRootOfPadded, lane_); }

  template <class F>
  DEVICE void store_row(u8* row) const {
    u32 codes[kLaneChannels];
    const float exact = quantize<F>(codes);
    constexpr u16 kNotANumber = 0x7e00;
    const bool finite = squared_norm_ - squared_norm_ == 0;
    const u16 scale = finite ? from_float<f16>(huge_ ? kLargestHalf : fminf(exact, kLargestHalf)).bits : kNotANumber;
    store_field<0, F::kLowBits>(row + F::kHeader, codes, scale == 0);
    if constexpr (F::kBits == 3) store_field<2, 1>(row + F::kTopBitsAt, codes, scale == 0);
    if (lane_ < F::kHeader / 2) reinterpret_cast<u16*>(row)[lane_] = lane_ ? 0 : scale;
  }

 private:
  static constexpr bool kMayBeHuge = !kSame<T, f16> || kCentred;

  // A vector whose squares could overflow is shrunk by a power of two. Its scale will be the largest anyway.
  DEVICE void measure() {
    squared_norm_ = x_.squared_norm();
    huge_ = kMayBeHuge && squared_norm_ > 0x1p100f;
    if (!huge_) return;
#pragma unroll
    for (float& x : x_.at) x *= 0x1p-80f;
    squared_norm_ = x_.squared_norm();
  }

  // Chooses the codes and returns the scale.
  template <class F>
  DEVICE float quantize(u32 (&codes)[kLaneChannels]) const {
    if constexpr (F::kTurbo) {
      const float to_unit = fast_rsqrt(squared_norm_);
      Channels levels;
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        int rank = 0;
        levels.at[i] = F::centroid(0);
#pragma unroll
        for (int j = 1; j < F::kMiddle; ++j)
          if (fabsf(x_.at[i]) * to_unit >= (F::centroid(j - 1) + F::centroid(j)) / 2)
            rank = j, levels.at[i] = F::centroid(j);
        codes[i] = rank ^ (x_.at[i] < 0 ? F::kMiddle - 1 : F::kMiddle);
      }
      return sqrtf(squared_norm_) * fast_rsqrt(levels.squared_norm() * (1.f / kPadded));
    } else {
      float largest = 0;
#pragma unroll
      for (const float x : x_.at) largest = fmaxf(largest, fabsf(x));
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) largest = fmaxf(largest, shuffle_xor(largest, distance));
      // Adding 2^23 rounds to the nearest integer.
      const float to_code = 127 * fast_reciprocal(largest);
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) codes[i] = bits_of(fmaf(x_.at[i], to_code, 0x1p23f + F::kMiddle)) & 0xff;
      return largest * (1 / kRootOfPadded);
    }
  }

  // Stores bits kLowest and up, kWidth in all, of every code.
  template <int kLowest, int kWidth>
  DEVICE void store_field(u8* to, const u32 (&codes)[kLaneChannels], bool zero) const {
    constexpr int kLaneBits = kLaneChannels * kWidth, kSharers = larger(16 / kLaneBits, 1);
    constexpr int kParts = larger(kLaneBits / 16, 1), kPartCodes = kLaneChannels / kParts;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      u32 bits = 0;
#pragma unroll
      for (int i = 0; i < kPartCodes; ++i)
        bits |= (codes[part * kPartCodes + i] >> kLowest & ((1 << kWidth) - 1)) << i * kWidth;
#pragma unroll
      for (int distance = 1; distance < kSharers; distance *= 2)
        bits |= shuffle_xor(bits, distance) << distance * kLaneBits;
      if (lane_ % kSharers == 0) reinterpret_cast<u16*>(to)[lane_ / kSharers * kParts + part] = zero ? 0 : bits;
    }
  }

  int lane_;
  Channels x_;
  float squared_norm_ = 0;
  bool huge_ = false;
};

// Takes the heads of one token that share a KV head through their norm, rotary embedding, centring and rotation.
class Rotator {
 public:
  // Reads only constants and the positions. `row` and `position` are as `Head` takes them.
  DEVICE Rotator(const HeadConstants<T>& constants, const Centring& centring, i64 row, int position, int kv_head,
                 Staging& staging, int lane)
      : transform_(constants, row, position, lane), rotation_(lane), staging_(staging), lane_(lane) {
    if constexpr (kCentred) {
      mean_ = Channels::load(centring.mean + kv_head * kHead, kHead, lane);
      scale_ = Channels::load(centring.scale + kv_head * kHead, kHead, lane);
    }
  }

  DEVICE Rotated operator()(Role role, Head::Lanes vector) const {
    if (role != kValue) transform_.apply(vector, role == kKey, lane_);
    sync_warp();
    vector.store(staging_.channels, lane_);
    sync_warp();
    Channels x = Channels::load(staging_.channels, kHead, lane_);
    if (kCentred && role != kValue && lane_ * kLaneChannels < kHead) {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i)
        x.at[i] = role == kKey ? (x.at[i] - mean_.at[i]) * fast_reciprocal(scale_.at[i]) : x.at[i] * scale_.at[i];
    }
    return Rotated(x, role, rotation_, lane_);
  }

 private:
  Head transform_;
  Rotation rotation_;
  Channels mean_, scale_;
  Staging& staging_;
  int lane_;
};

}  // namespace packed
