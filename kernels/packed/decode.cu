// Decode attention on a packed cache (decode.cuh) as a launch of its own.
//
// Parameters: those of decode.cuh; BLOCKS, as in attention/decode.cu; SHARED_BYTES, the size of `Shared`.
#include "packed/decode.cuh"

using Params = packed::Params;

static_assert(sizeof(packed::Shared) == SHARED_BYTES, "the host and the kernel disagree on shared memory");
NIBBLE_SHARED_BYTES(sizeof(packed::Shared));

NIBBLE_KERNEL(packed::kThreads, BLOCKS) {
  release_next();
  preload(p);
  const u32 started = nanoseconds();
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  const bool faulted = p.problem.fault->raised;
  Cursor<Variant> at(p.problem, p.schedule);
  const Padding<Variant> padding(p.problem);
  if (faulted || at.done()) {
    await_previous();
    if (!faulted) padding.clear(p.problem, p.y);
    if (p.schedule.holds_place) hold_place(started);
    return;
  }
  BetweenLaunches link;
  packed::decode(p, *reinterpret_cast<packed::Shared*>(shared_memory()), at, link, warp, lane);
  padding.clear(p.problem, p.y);
}
