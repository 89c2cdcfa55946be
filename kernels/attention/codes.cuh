// The entries of ONNX Runtime's quantised cache. An entry stands for code x scale, rounded to the query's type.
#pragma once

#include "common/pairs.cuh"
#include "ptx/fp8.cuh"

namespace attention {

// Four-bit codes are offset by 8, low nibble first, and fp8 is e4m3.
enum class Code { None, Int8, Int4, Fp8 };

template <Code kCode>
constexpr int kCodeBits = kCode == Code::Int4 ? 4 : 8;

// The scales of the keys and of the values.
struct CacheScales {
  const float* scales[2];  // [KV heads, head size], or one number
  int per_channel[2];

  // `channel` counts through the KV heads.
  DEVICE float of(bool values, int channel) const {
    return values ? scales[1][channel * per_channel[1]] : scales[0][channel * per_channel[0]];
  }
};

// Ties go to even. |x| is below 2^22.
DEVICE int nearest(float x) { return int(bits_of(x + 0x1.8p23f)) - 0x4b400000; }

// All saturate, and a scale of 0 stores 0.
template <Code kCode>
DEVICE u32 encode(float value, float scale) {
  const float x = scale == 0.f ? 0.f : value * (1.f / scale);
  if (kCode == Code::Int8) return nearest(fminf(fmaxf(x, -128.f), 127.f)) & 0xff;
  if (kCode == Code::Int4) return nearest(fminf(fmaxf(x, -8.f), 7.f)) + 8;
  const float size = fminf(fabsf(x), 448.f);
  const u32 bits = bits_of(size), normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return (size < 0x1p-6f ? nearest(size * 512.f) : normal) | (bits_of(x) >> 24 & 0x80);
}

// Codes 2 `pair` and 2 `pair` + 1 of a word. Integers enter the low bits of a float, as conversions are slow.
template <Code kCode>
DEVICE Float2 decode_pair(u32 word, int pair) {
  if constexpr (kCode == Code::Int8) {
    const auto of = [&](int i) {
      return float_of(pick_bytes(word ^ 0x80808080, 0x4b000000, 0x7540 + i)) - (0x1p23f + 128);
    };
    return {of(2 * pair), of(2 * pair + 1)};
  } else if constexpr (kCode == Code::Int4) {
    const auto of = [&](int i) { return float_of(0x4b000000 | (word >> 4 * i & 15)) - (0x1p23f + 8); };
    return {of(2 * pair), of(2 * pair + 1)};
  } else {
#if NIBBLE_ARCH >= 90
    const u32 halves = widen_fp8_pair(word >> 16 * pair);
    return {low_of<f16>(halves), high_of<f16>(halves)};
#else
    const auto of = [&](int i) {
      const u32 code = word >> 8 * i, size = code & 0x7f;
      return 256.f * to_float(f16{u16((code & 0x80) << 8 | (size == 0x7f ? 0x7e00 : size << 7))});
    };
    return {of(2 * pair), of(2 * pair + 1)};
#endif
  }
}

// Two codes of eight bits as a pair of fp16 numbers, exactly. They are the bytes kLow and kHigh of the word.
template <Code kCode, int kLow, int kHigh>
DEVICE u32 halves_of(u32 word) {
  if constexpr (kCode == Code::Int8) {
    constexpr u32 kOne = 0x3c003c00, kOffset = 0xe480e480;  // code + 128 in the mantissa of 1024, less 1152
    return fma_pair<f16>(pick_bytes(word ^ 0x80808080, 0x64, 0x4040 + kLow + (kHigh << 8)), kOne, kOffset);
  } else {
    const u32 codes = kHigh == kLow + 1 ? word >> 8 * kLow : pick_bytes(word, 0, kLow + (kHigh << 4));
#if NIBBLE_ARCH >= 90
    return widen_fp8_pair(codes);
#else
    const Float2 pair = decode_pair<kCode>(codes, 0);
    return pack_pair<f16>(pair.x, pair.y);
#endif
  }
}

// Writes a warp's key or value as a row of the cache: as it is, or in codes.
template <class V>
DEVICE void store_row(u8* row, const typename V::Head::Lanes& head, const CacheScales& scales, bool is_value,
                      int kv_head, int lane) {
  using T = typename V::T;
  if constexpr (V::kCode == Code::None) {
    head.store(reinterpret_cast<T*>(row), lane);
  } else {
    head.each_pair(lane, [&](int pair, u32 word) {
      const int channel = kv_head * V::kHead + 2 * pair;
      const u32 codes = encode<V::kCode>(low_of<T>(word), scales.of(is_value, channel)) |
                        encode<V::kCode>(high_of<T>(word), scales.of(is_value, channel + 1)) << kCodeBits<V::kCode>;
      if (V::kCode == Code::Int4) {
        row[pair] = codes;
      } else {
        reinterpret_cast<u16*>(row)[pair] = codes;
      }
    });
  }
}

}  // namespace attention
