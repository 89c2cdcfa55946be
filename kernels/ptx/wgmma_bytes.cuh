// `wgmma` on signed bytes (sm_90a). It has no host twin.
#pragma once

#include "ptx/wgmma.cuh"

template <int kCount>
DEVICE void pin(int (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// clang-format off
#define NIBBLE_INTS_8(at) "+r"(c[at]), "+r"(c[at + 1]), "+r"(c[at + 2]), "+r"(c[at + 3]), \
                          "+r"(c[at + 4]), "+r"(c[at + 5]), "+r"(c[at + 6]), "+r"(c[at + 7])
#define NIBBLE_INTS_32(at) NIBBLE_INTS_8(at), NIBBLE_INTS_8(at + 8), NIBBLE_INTS_8(at + 16), NIBBLE_INTS_8(at + 24)
#define NIBBLE_INTS_64(at) NIBBLE_INTS_32(at), NIBBLE_INTS_32(at + 32)
#define NIBBLE_INTS_96(at) NIBBLE_INTS_64(at), NIBBLE_INTS_32(at + 64)
#define NIBBLE_INTS_128(at) NIBBLE_INTS_64(at), NIBBLE_INTS_64(at + 64)
#define NIBBLE_WGMMA_BYTES(n, sums, rest)                                                                   \
  if constexpr (kSums == sums)                                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8 {" NIBBLE_LIST_##sums "}, " rest ", 1;" \
                 : NIBBLE_INTS_##sums(0) : "l"(a), "l"(b))

// c (64 x 2 kSums) += a (64 x 32) * b. Both operands are in shared memory, with rows that run along k.
template <int kSums>
DEVICE void wgmma_bytes(int (&c)[kSums], u64 a, u64 b) {
  static_assert(kSums == 64 || kSums == 96 || kSums == 128, "no such shape is spelled out");
  NIBBLE_WGMMA_BYTES(128, 64, "%64, %65");
  NIBBLE_WGMMA_BYTES(192, 96, "%96, %97");
  NIBBLE_WGMMA_BYTES(256, 128, "%128, %129");
}
// clang-format on
