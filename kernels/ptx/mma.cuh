// Warp-wide tensor-core instructions. Below, lane = 4 g + t, and a register holds two neighbours in k.
#pragma once

#include "common/kernel.cuh"

// c (16 x 8) += a (16 x 16) * b (16 x 8).
//   a[0]: row g, k = 2t    a[1]: row g + 8, k = 2t    a[2]: row g, k = 2t + 8    a[3]: row g + 8, k = 2t + 8
//   b0: column g, k = 2t   b1: column g, k = 2t + 8
//   c[0], c[1]: row g, columns 2t and 2t + 1          c[2], c[3]: the same of row g + 8
template <class T>
DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define NIBBLE_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, f16>) NIBBLE_MMA("f16");
  if constexpr (kSame<T, bf16>) NIBBLE_MMA("bf16");
#undef NIBBLE_MMA
}

// The same for signed bytes, with a of 16 x 32. A register holds four neighbours in k, from 4t or 4t + 16.
DEVICE void mma_bytes(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Loads four 8 x 8 matrices of 16-bit values from shared memory. Lane 8 i + r points at the 16 bytes of row r of
// matrix i, and m[i] receives elements 2t and 2t + 1 of row g.
DEVICE void load_matrices(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, but m[i] receives element g of rows 2t and 2t + 1.
DEVICE void load_matrices_transposed(u32 (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}
