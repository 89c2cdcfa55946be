// A barrier for kThreads threads of a block, in whole warps. A kernel may have one.
#pragma once

#include "common/kernel.cuh"

template <int kThreads>
struct Meeting {
  // One thread does this, and the whole block must meet before any use.
  DEVICE void open() {}

  // Barriers 0 and 1 are those of `sync_all` and `sync_block`.
  DEVICE void attend(u32 /* earlier meetings */) { asm volatile("bar.sync 2, %0;" ::"n"(kThreads) : "memory"); }
};
