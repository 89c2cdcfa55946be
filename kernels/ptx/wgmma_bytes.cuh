// `wgmma` on signed bytes (sm_90a). It has no host twin.
#pragma once

#include "ptx/wgmma.cuh"

template <int kCount>
DEVICE void pin(int (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// clang-format off
#define NIBBLE_INTS_8(mode, at) mode(c[at]), mode(c[at + 1]), mode(c[at + 2]), mode(c[at + 3]), \
                                mode(c[at + 4]), mode(c[at + 5]), mode(c[at + 6]), mode(c[at + 7])
#define NIBBLE_INTS_16(mode, at) NIBBLE_INTS_8(mode, at), NIBBLE_INTS_8(mode, at + 8)
#define NIBBLE_INTS_32(mode, at) NIBBLE_INTS_16(mode, at), NIBBLE_INTS_16(mode, at + 16)
#define NIBBLE_INTS_48(mode, at) NIBBLE_INTS_32(mode, at), NIBBLE_INTS_16(mode, at + 32)
#define NIBBLE_INTS_64(mode, at) NIBBLE_INTS_32(mode, at), NIBBLE_INTS_32(mode, at + 32)
#define NIBBLE_WGMMA_BYTES(n, sums, rest, mode, keep)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8 {" NIBBLE_LIST_##sums "}, " rest ", " keep ";" \
               : NIBBLE_INTS_##sums(mode, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define NIBBLE_BYTES(n, sums, rest)                                                       \
  if constexpr (kSums == sums) {                                                          \
    if (accumulate) NIBBLE_WGMMA_BYTES(n, sums, rest, "+r", "1");                         \
    else NIBBLE_WGMMA_BYTES(n, sums, rest, "=r", "0");                                    \
  }

// c (64 x 2 kSums) = a (64 x 32) * b, plus c if `accumulate`, which is known at compile time.
template <int kSums>
DEVICE void wgmma_bytes(int (&c)[kSums], const u32 (&a)[4], u64 b, bool accumulate) {
  static_assert(kSums == 32 || kSums == 48 || kSums == 64, "no such shape is spelled out");
  NIBBLE_BYTES(64, 32, "{%32, %33, %34, %35}, %36")
  NIBBLE_BYTES(96, 48, "{%48, %49, %50, %51}, %52")
  NIBBLE_BYTES(128, 64, "{%64, %65, %66, %67}, %68")
}
// clang-format on
