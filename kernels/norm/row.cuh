// A block normalises one row in the order of rms.cuh, with a warp for each slice.
#pragma once

#include "norm/rms.cuh"

constexpr int kMostRowThreads = kMostSlices * kWarp;

// The warps that share a row, and the shared memory in which they meet.
struct BlockOfRow {
  Squares squares;

  DEVICE static int row() { return blockIdx.x; }
  DEVICE static int slice() { return threadIdx.x / kWarp; }

  DEVICE void open() {
    if (threadIdx.x >= blockDim.x / kWarp && threadIdx.x < kMostSlices) squares.of_slice[threadIdx.x] = 0;
  }

  // Ends when `squares` is complete.
  DEVICE void exchange(float sum, int lane) {
    if (lane == 0) squares.of_slice[slice()] = sum;
    sync_block();
  }
};

// `read(at)` and `gain(at)` give the chunk that starts at element `at`. A thread may read a chunk twice, but not after
// `write(at, chunk, normalized)`. This waits for the previous launch, and takes the `Warps` at the start of shared
// memory.
template <class Warps = BlockOfRow, class Read, class Gain, class Write>
DEVICE void normalize_row(int width, float inverse_width, float epsilon, Read read, Gain gain, Write write) {
  const int lane = threadIdx.x % kWarp;
  const Range slice = finest_slice(ceil_div(width, kUnitInputs), Warps::slice());
  const int first = slice.begin * kUnitInputs + lane * kChunk, end = smaller(slice.end * kUnitInputs, width);
  Warps& warps = *reinterpret_cast<Warps*>(shared_memory());
  warps.open();
  await_previous();
  // Only now, so that the next launch finds every multiprocessor alike and spreads evenly over them.
  release_next();

  // The first chunks stay in registers, so that a row of usual width takes one trip to memory.
  constexpr int kKept = 2, kStride = kWarp * kChunk;
  Chunk kept[kKept], gains[kKept];
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    // A branch would hold the next chunk's loads back, so a thread without this chunk reads the row's first.
    const int at = first + i * kStride < end ? first + i * kStride : 0;
    kept[i] = read(at), gains[i] = gain(at);
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kKept; ++i)
    if (first + i * kStride < end) sum = kept[i].add_squares(sum);
  for (int at = first + kKept * kStride; at < end; at += kStride) sum = read(at).add_squares(sum);
  warps.exchange(warp_sum(sum), lane);

  const float factor = warps.squares.factor(inverse_width, epsilon);
#pragma unroll
  for (int i = 0; i < kKept; ++i)
    if (first + i * kStride < end) write(first + i * kStride, kept[i], kept[i].normalized(factor, gains[i]));
  for (int at = first + kKept * kStride; at < end; at += kStride) {
    const Chunk chunk = read(at);
    write(at, chunk, chunk.normalized(factor, gain(at)));
  }
}
