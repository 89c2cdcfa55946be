// Conversions and arithmetic on single values and on pairs of 16-bit floats. All round to nearest even.
// Kernels may also call fmaf, fmaxf, fminf, fabsf, sqrtf, expf, logf, log1pf, powf, tanhf, erff, sinf and cosf.
#pragma once

DEVICE u32 bits_of(float x) { return __float_as_uint(x); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(bf16 x) { return float_of(u32(x.bits) << 16); }
DEVICE float to_float(f16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

template <class T>
DEVICE T from_float(float x) {
  if constexpr (kSame<T, float>) {
    return x;
  } else {
    T y;
    if constexpr (kSame<T, f16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    if constexpr (kSame<T, bf16>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
  }
}

template <class T>
DEVICE u32 pack_pair(float low, float high) {
  u32 pair;
  if constexpr (kSame<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  if constexpr (kSame<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// a * b + c in each half, rounded once.
template <class T>
DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (kSame<T, f16>) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  if constexpr (kSame<T, bf16>) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

template <class T>
DEVICE u32 multiply_pair(u32 a, u32 b) {
  u32 d;
  if constexpr (kSame<T, f16>) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  } else {
#if NIBBLE_ARCH >= 90
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
#else
    d = fma_pair<T>(a, b, 0x80008000);
#endif
  }
  return d;
}

// The low (0) or high (1) half of a pair, in both halves. Written so that the compiler can fold it into its user.
template <int kHalf>
DEVICE u32 spread_half(u32 pair) {
  u32 both;
  if constexpr (kHalf == 0) asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(both) : "r"(pair));
  if constexpr (kHalf == 1) asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(both) : "r"(pair));
  return both;
}

// Of each half, as unsigned integers; sm_90 and up.
DEVICE u32 larger_halves(u32 a, u32 b) {
  u32 both;
  asm("max.u16x2 %0, %1, %2;" : "=r"(both) : "r"(a), "r"(b));
  return both;
}
DEVICE u32 smaller_halves(u32 a, u32 b) {
  u32 both;
  asm("min.u16x2 %0, %1, %2;" : "=r"(both) : "r"(a), "r"(b));
  return both;
}

// (word & mask) | bits in one instruction.
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

// Each of the selector's four low nibbles, 0 to 7, picks a byte from `low` and `high`.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }

// Within 2 units in the last place; subnormal results become zero.
DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE float fast_rsqrt(float x) {
  float y;
  asm("rsqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
