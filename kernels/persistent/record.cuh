// A product's entry in the table of step.cu. `persistent/record.rs` in nibble-ops writes it.
#pragma once

#include "linear/layout.cuh"

// What comes between a product and the next.
enum Mixer { kNoMixer, kAttention, kDelta };

// A narrow matrix (linear/narrow.cuh) is dense. Its blocks have no share in the next product, which takes the same x.
// A dense router is multiplied like one, but is a phase of its own. The experts' two projections (experts.cuh) follow
// one another.
enum Form { kPlain, kGated, kExpertsUp, kExpertsDown, kNarrow, kDenseRouter };

constexpr bool kHasFront = FRONT_UNITS > 0;

// Two lines of the constant cache, of which the workers need only the first.
struct ProductRecord {
  const T* x;
  const T* gain;  // or null, for no norm
  int x_stride, k;
  // The tiles are dealt to `blocks` blocks, from `first_block` on in steps of `direction`, which is 1 or -1. The first
  // `longer_blocks` of those have one tile more.
  int first_block, direction, blocks, block_tiles, longer_blocks;
  float inverse_k, epsilon;
  Form form;
  Mixer then;

  const u8* weights;
  const u32* bias;      // or null
  const u32* residual;  // or null
  T* y;
  T* copy;  // or null: where launches after this one find y, if later phases read it too
  i64 residual_stride;
  int width;
  // The experts' up projection has more tiles than those (up_order.cuh): a shared expert's at `weights`, and a front
  // that is dealt to all blocks, from the last one down.
  int early_tiles;
  int block_front_tiles, longer_fronts;

  DEVICE Range own_tiles() const {
    const int place = (int(blockIdx.x) - first_block) * direction;
    const int begin = place * block_tiles + smaller(place, longer_blocks);
    return {begin, begin + (u32(place) < u32(blocks) ? block_tiles + (place < longer_blocks) : 0)};
  }

  // A block does these before its other tiles, while it waits for the routing. The router has the first blocks.
  DEVICE Range own_early_tiles() const {
    const int begin = 2 * (gridDim.x - 1 - blockIdx.x);
    return {smaller(begin, early_tiles), smaller(begin + 2, early_tiles)};
  }

  DEVICE Range own_front_tiles() const {
    if (!kHasFront) return {0, 0};
    const int place = gridDim.x - 1 - blockIdx.x, begin = place * block_front_tiles + smaller(place, longer_fronts);
    return {begin, begin + block_front_tiles + (place < longer_fronts)};
  }

  // The size of the block's first batch, if batches have at most `most` tiles. The front ends with a batch, so that
  // its results are sent at once.
  DEVICE int first_batch(int most) const {
    const int front = own_front_tiles().size();
    return front ? u32(own_early_tiles().size() + front - 1) % most + 1 : most;
  }
};
