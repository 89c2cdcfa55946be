// A barrier at which some whole warps of a block only arrive, and others wait for them. A kernel may have one.
#pragma once

#include "common/kernel.cuh"

// Counts threads. No giver may come for the next round before this one has ended.
template <int kGivers, int kTakers>
struct Handover {
  // One thread does this, and all must meet before any use.
  DEVICE void open() {}

  // Barriers 0 and 1 are those of `sync_all` and `sync_block`.
  DEVICE void give() { asm volatile("bar.arrive 2, %0;" ::"n"(kGivers + kTakers) : "memory"); }
  DEVICE void take(u32 /* round, from 0 */) { asm volatile("bar.sync 2, %0;" ::"n"(kGivers + kTakers) : "memory"); }
};
