// Host twin of ptx/math.cuh. The approximate functions are exact here.
#pragma once

extern "C" {
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float fabsf(float) noexcept;
float sqrtf(float) noexcept;
float expf(float) noexcept;
float logf(float) noexcept;
float log1pf(float) noexcept;
float powf(float, float) noexcept;
float tanhf(float) noexcept;
float erff(float) noexcept;
float sinf(float) noexcept;
float cosf(float) noexcept;
}

DEVICE u32 bits_of(float x) { return __builtin_bit_cast(u32, x); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }

namespace host {

// A pair is worked on in the first two elements of a vector.
using Floats = float __attribute__((vector_size(16)));
using Words = u32 __attribute__((vector_size(16)));
using Halves = short __attribute__((vector_size(16)));

template <class T>
DEVICE Floats widen(u32 pair) {
  static_assert(kSame<T, f16> || kSame<T, bf16>, "a pair holds 16-bit floats");
  const Halves halves = Halves(Words{pair});
  if constexpr (kSame<T, f16>) return __builtin_ia32_vcvtph2ps(halves);
  return Floats(__builtin_ia32_punpcklwd128(Halves{}, halves));
}

DEVICE u32 high_halves(Words words) { return Words(__builtin_ia32_pshuflw(Halves(words), 0b1101))[0]; }

template <class T>
DEVICE u32 narrow(Floats x) {
  if constexpr (kSame<T, f16>) return Words(__builtin_ia32_vcvtps2ph(x, 0))[0];
  const Words bits = Words(x);
  return high_halves(x == x ? bits + 0x7fff + (bits >> 16 & 1) : Words{} + 0x7fff0000);
}

// Rounding to odd first makes the second rounding, to 16 bits, that of the exact result.
template <class T>
__attribute__((noinline, cold)) u32 careful_fma(u32 a, u32 b, u32 c) {
  const Floats x = widen<T>(a), y = widen<T>(b), z = widen<T>(c);
  return narrow<T>(Floats{runtime().fma_to_odd(x[0], y[0], z[0]), runtime().fma_to_odd(x[1], y[1], z[1])});
}

DEVICE float flush_subnormal(float x) { return fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

}  // namespace host

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(bf16 x) { return float_of(u32(x.bits) << 16); }
DEVICE float to_float(f16 x) { return host::widen<f16>(x.bits)[0]; }

template <class T>
DEVICE T from_float(float x) {
  if constexpr (kSame<T, float>) {
    return x;
  } else {
    return T{u16(host::narrow<T>(host::Floats{x}))};
  }
}

template <class T>
DEVICE u32 pack_pair(float low, float high) {
  return host::narrow<T>(host::Floats{low, high});
}

// A sum that already fits 16 bits, as in unpacking weights, is not rounded a second time.
template <class T>
DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  const host::Floats sum = __builtin_ia32_vfmaddps(host::widen<T>(a), host::widen<T>(b), host::widen<T>(c));
  const u32 pair = kSame<T, f16> ? host::narrow<T>(sum) : host::high_halves(host::Words(sum));
  const bool fits = !__builtin_ia32_movmskps(host::Floats(host::widen<T>(pair) != sum));
  return __builtin_expect(fits, 1) ? pair : host::careful_fma<T>(a, b, c);
}

// The product of two 16-bit floats is exact in 32 bits.
template <class T>
DEVICE u32 multiply_pair(u32 a, u32 b) {
  return host::narrow<T>(host::widen<T>(a) * host::widen<T>(b));
}

template <int kHalf>
DEVICE u32 spread_half(u32 pair) {
  return (pair >> 16 * kHalf & 0xffff) * 0x10001;
}

DEVICE u32 larger_halves(u32 a, u32 b) { return ((a > b ? a : b) & 0xffff0000) | u16(u16(a) > u16(b) ? a : b); }
DEVICE u32 smaller_halves(u32 a, u32 b) { return ~larger_halves(~a, ~b); }

DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) { return (word & mask) | bits; }

DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64(high) << 32 | low;
  const auto pick = [=](int i) { return u32(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

DEVICE float fast_exp2(float x) { return host::flush_subnormal(__builtin_exp2f(x)); }
DEVICE float fast_reciprocal(float x) { return host::flush_subnormal(1.f / host::flush_subnormal(x)); }
DEVICE float fast_rsqrt(float x) { return 1.f / sqrtf(x); }
