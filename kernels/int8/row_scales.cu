// Works out the scale of each row of packed weights (weights.cuh), once. A warp takes a tile.
#include "int8/weights.cuh"

struct Params {
  const u8* weights;
  RowScales* row_scales;  // by pair of packed rows
  int units;
};

NIBBLE_KERNEL(kWarp, 1) {
  await_previous();
  const int lane = threadIdx.x;
  float largest[2] = {0, 0};
  for (int unit = 0; unit < p.units; ++unit) {
    LaneWeights own;
    own.load(p.weights + (i64(blockIdx.x) * p.units + unit) * kUnitBytes, lane);
#pragma unroll
    for (int i = 0; i < 2 * kUnitBlocks; ++i) {
      const int block = i / 2, shift = i % 2 * 16;
      const int zero = own.zero_pair(block) >> shift & 15;
      const float bound = low_of<T>(own.scales.word[block] >> shift) * larger(zero, 15 - zero);
      largest[i % 2] = larger_magnitude(largest[i % 2], bound);
    }
  }
  if (lane % 4 == 0)
    p.row_scales[blockIdx.x * 8 + lane / 4] = {{scale_for(largest[0]), scale_for(largest[1])},
                                               {inverse_for(largest[0]), inverse_for(largest[1])}};
}
