// Gathers rows of a packed matrix: an embedding look-up in the output head's copy of a tied table.
// A negative id counts from the end. One out of range raises a fault and gives zeros.
//
// Parameters: those of layout.cuh; ID, the type of the ids.
#include "common/fault.cuh"
#include "linear/layout.cuh"

struct Params {
  const u8* packed;
  const ID* ids;
  T* y;
  Checker range;
  int rows, k;
};

constexpr int kThreads = 128;

// A block takes one id, and four threads take a unit.
NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  const i64 id = p.ids[blockIdx.x];
  const bool valid = id >= -p.rows && id < p.rows;
  if (!valid && threadIdx.x == 0) p.range.raise(id, p.rows);
  const int row = valid ? (id < 0 ? id + p.rows : id) : 0, t = threadIdx.x % 4;
  const int units = ceil_div(p.k, kUnitInputs);
  T* y = p.y + i64(blockIdx.x) * p.k;
  for (int u = threadIdx.x / 4; u < units; u += kThreads / 4) {
    LaneWeights weights;
    weights.load(p.packed + (i64(row / kTileRows) * units + u) * kUnitBytes, row % kTileRows / 2 * 4 + t);
#pragma unroll
    for (int step = 0; step < kUnitSteps; ++step) {
      u32 a[4];
      weights.expand(a, step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int input = u * kUnitInputs + step * kStepInputs + i / 2 * 8 + 2 * t + i % 2;
        const u32 pair = row % 2 ? a[i / 2 * 2 + 1] : a[i / 2 * 2];
        if (input < p.k) y[input] = T{u16(valid ? pair >> 16 * (i % 2) : 0)};
      }
    }
  }
}
