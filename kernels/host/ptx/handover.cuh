// Host twin of ptx/handover.cuh.
#pragma once

#include "ptx/bulk.cuh"

template <int kGivers, int kTakers>
struct Handover {
  Barrier barrier;

  DEVICE void open() { barrier_init(&barrier, kGivers + kTakers); }
  DEVICE void give() { barrier_arrive(&barrier); }
  DEVICE void take(u32 round) { give(), barrier_await(&barrier, round % 2); }
};
