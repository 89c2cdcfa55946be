// Raises a fault for a position outside the rotary tables. One block.
#include "common/fault.cuh"

constexpr int kThreads = 256;

struct Params {
  const i64* positions;
  i64 count, table_rows;
  Checker checker;
};

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
#pragma unroll 4
  for (i64 i = threadIdx.x; i < p.count; i += kThreads) {
    const i64 position = p.positions[i];
    if (position < 0 || position >= p.table_rows) p.checker.raise(position, p.table_rows);
  }
}
