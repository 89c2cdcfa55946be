// How the workers learn of their phases. The table lies in constant memory, where each first look stalls a warp for
// about as long as a trip to L2, and a warp's share of a product takes a hundred instructions to work out. Both would
// come between one phase and the next. So a finisher does that ahead of time, and leaves a brief in shared memory.
#pragma once

#include "persistent/ring.cuh"

// A queue from one warp to kReaders threads. The workers' n-th brief is about the n-th product, and the mixer that
// follows it.
template <class Brief, int kReaders = WORKERS>
struct Briefs {
  // One is being written while the workers may still be at the mixer of the product before the present one.
  static constexpr int kCount = 3;
  using Position = Slot<kCount>;

  Brief all[kCount];
  Barrier written[kCount], read[kCount];

  // One thread does this, and all must meet before any use.
  DEVICE void open() {
    for (int i = 0; i < kCount; ++i) barrier_init(written + i, kWarp), barrier_init(read + i, kReaders);
  }

  // All lanes of one warp call this, and through it `compose(brief)`.
  template <class Compose>
  DEVICE void write(Position at, Compose compose) {
    // A wait for the lap before the first passes at once.
    barrier_await(read + at.index, at.parity ^ 1);
    compose(all[at.index]);
    barrier_arrive(written + at.index);
  }

  // The readers' side.
  DEVICE const Brief& await(Position at) {
    barrier_await(written + at.index, at.parity);
    return all[at.index];
  }
  DEVICE void release(Position at) { barrier_arrive(read + at.index); }
};

// By all lanes of a warp.
template <class Record>
DEVICE void copy_record(Record& to, const Record& from, int lane) {
  static_assert(sizeof(Record) % sizeof(u64) == 0);
  for (u32 i = lane; i < sizeof(Record) / sizeof(u64); i += kWarp)
    reinterpret_cast<u64*>(&to)[i] = reinterpret_cast<const u64*>(&from)[i];
}
