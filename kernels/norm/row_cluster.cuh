// For `normalize_row` on Hopper: a cluster of CLUSTER blocks takes a row that has all kMostSlices slices. That is for
// few rows which take many bytes to read, where what one multiprocessor gets from L2 would be the limit.
#pragma once

#include "norm/row.cuh"
#include "ptx/wgmma.cuh"

struct ClusterOfRow {
  Squares squares;
  Barrier complete;

  DEVICE static int row() { return blockIdx.x / CLUSTER; }
  DEVICE static int slice() { return blockIdx.x % CLUSTER * (kMostSlices / CLUSTER) + threadIdx.x / kWarp; }

  DEVICE void open() {
    if (threadIdx.x == 0) barrier_init(&complete, 1), barrier_arrive_expecting(&complete, sizeof(squares));
    sync_cluster();
  }

  // No block ends before every store into it has landed.
  DEVICE void exchange(float sum, int lane) {
    if (lane < CLUSTER) store_in(&squares.of_slice[slice()], sum, &complete, lane);
    barrier_await(&complete, 0);
  }
};
