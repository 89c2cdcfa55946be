// Host twin of ptx/mma.cuh. Lanes hand over their operands, and the emulator works on the whole warp's.
#pragma once

#include "common/kernel.cuh"

template <class T>
DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 line = __builtin_LINE()) {
  static_assert(kSame<T, f16> || kSame<T, bf16>, "mma multiplies 16-bit floats");
  const host::Registers r;
  r[0] = bits_of(c[0]), r[1] = bits_of(c[1]), r[2] = bits_of(c[2]), r[3] = bits_of(c[3]);
  r[4] = a[0], r[5] = a[1], r[6] = a[2], r[7] = a[3];
  r[8] = b0, r[9] = b1;
  host::stop(kSame<T, f16> ? host::kMmaF16 : host::kMmaBf16, line);
  c[0] = float_of(r[0]), c[1] = float_of(r[1]), c[2] = float_of(r[2]), c[3] = float_of(r[3]);
}

DEVICE void mma_bytes(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 line = __builtin_LINE()) {
  const host::Registers r;
  r[0] = c[0], r[1] = c[1], r[2] = c[2], r[3] = c[3];
  r[4] = a[0], r[5] = a[1], r[6] = a[2], r[7] = a[3];
  r[8] = b0, r[9] = b1;
  host::stop(host::kMmaI8, line);
  c[0] = r[0], c[1] = r[1], c[2] = r[2], c[3] = r[3];
}

namespace host {

DEVICE void load_rows(Stop form, u32 (&m)[4], const void* row, u32 line) {
  const Registers r;
  const u64 address = reinterpret_cast<u64>(row);
  r[4] = address, r[5] = address >> 32;
  stop(form, line);
  m[0] = r[0], m[1] = r[1], m[2] = r[2], m[3] = r[3];
}

}  // namespace host

DEVICE void load_matrices(u32 (&m)[4], const void* row, u32 line = __builtin_LINE()) {
  host::load_rows(host::kLoadMatrices, m, row, line);
}
DEVICE void load_matrices_transposed(u32 (&m)[4], const void* row, u32 line = __builtin_LINE()) {
  host::load_rows(host::kLoadMatricesTransposed, m, row, line);
}
