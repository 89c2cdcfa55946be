// Host twin of ptx/meeting.cuh.
#pragma once

#include "ptx/bulk.cuh"

template <int kThreads>
struct Meeting {
  Barrier barrier;

  DEVICE void open() { barrier_init(&barrier, kThreads); }
  DEVICE void attend(u32 earlier) { barrier_arrive(&barrier), barrier_await(&barrier, earlier % 2); }
};
