// Works out the scale of each row of turned weights (weights.cuh), once. A warp takes a tile.
#include "int8/weights.cuh"

struct Params {
  const u8* weights;
  RowScales* row_scales;  // by pair of packed rows
  int k;
};

NIBBLE_KERNEL(kWarp, 1) {
  await_previous();
  const int lane = threadIdx.x, units = ceil_div(p.k, kUnitInputs);
  const WeightRotation rotation(lane);
  float largest[2] = {0, 0};
  for (int unit = 0; unit < units; ++unit) {
    LaneWeights own;
    own.load(p.weights + (i64(blockIdx.x) * units + unit) * kUnitBytes, lane);
    WeightRotation::Results results;
    rotation.apply(results, own, p.k - unit * kUnitInputs);
#pragma unroll
    for (int i = 0; i < 8 * kUnitSteps; ++i) largest[i % 2] = larger_magnitude(largest[i % 2], results[i % 2][i / 2]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) largest[i % 2] = larger_magnitude(largest[i % 2], shuffle_xor(largest[i % 2], 1 + i / 2));
  if (lane % 4 == 0)
    p.row_scales[blockIdx.x * 8 + lane / 4] = {
        {scale_for(largest[0]) / kUnitInputs, scale_for(largest[1]) / kUnitInputs},
        {inverse_for(largest[0]), inverse_for(largest[1])}};
}
