// Writes one matrix as turned bytes (weights.cuh), for one step. The warps take its units in turn, from the last on, so
// that those which the product needs first are the likeliest to be in L2.
#include "int8/weights.cuh"

struct Params {
  const u8* weights;
  const RowScales* row_scales;
  Vector* bytes;  // [tiles, units, 16 rows, 128]; rows 2 g and 2 g + 1 of a tile are at g and g + 8
  int k, tiles;
};

constexpr int kWarps = 8, kRowVectors = kUnitInputs / 16;

NIBBLE_KERNEL(kWarps* kWarp, 2) {
  const int lane = threadIdx.x % kWarp, units = ceil_div(p.k, kUnitInputs), stride = gridDim.x * kWarps;
  const WeightRotation rotation(lane);
  int index = p.tiles * units - 1 - (blockIdx.x * kWarps + threadIdx.x / kWarp);
  LaneWeights next;
  Float2 next_inverses;
  const auto fetch = [&](u32 at) {
    next.load(p.weights + u64(at) * kUnitBytes, lane);
    next_inverses = p.row_scales[at / units * 8 + lane / 4].inverses;
  };
  fetch(larger(index, 0));
  await_previous();
  release_next();
  for (; index >= 0; index -= stride) {
    const LaneWeights own = next;
    const Float2 inverses = next_inverses;
    fetch(index >= stride ? index - stride : index);
    WeightRotation::Results results;
    rotation.apply(results, own, p.k - u32(index) % units * kUnitInputs);
    Vector* to = p.bytes + (i64(index) * kTileRows + lane / 4) * kRowVectors + lane % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      to[i / 2 * 8 * kRowVectors + i % 2 * 4] = to_bytes(results[i / 2] + i % 2 * 16, i / 2 ? inverses.y : inverses.x);
  }
}
