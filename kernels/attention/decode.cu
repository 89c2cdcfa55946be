// Decode attention (decode.cuh) as a launch of its own, with one or two blocks on each multiprocessor.
//
// Parameters: all of variant.cuh; SHARED_BYTES, the shared memory that the block should stay within; BLOCKS, how many
// must fit a multiprocessor's registers.
#include "attention/decode.cuh"
#include "attention/variant.cuh"

// The ring takes what room there is, up to two tiles of keys with their values, or three if they are codes.
constexpr int kMostStages = Variant::kCode == Code::None ? 4 : 6;
constexpr int kRoom = SHARED_BYTES - int(sizeof(DecodeShared<Variant>));

struct V : Variant {
  static constexpr int kStages = larger(smaller(kRoom / int(sizeof(Tile<Variant>) + 16), kMostStages), 2);
};

using Params = DecodeParams<V>;

struct Shared {
  Stages<V> stages;
  DecodeShared<V> decode;
};

NIBBLE_SHARED_BYTES(sizeof(Shared));

NIBBLE_KERNEL(kDecodeThreads, BLOCKS) {
  release_next();
  preload(p);
  const u32 started = nanoseconds();
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  const bool faulted = p.problem.fault->raised;
  Cursor<V> at(p.problem, p.schedule);
  const Padding<V> padding(p.problem);
  if (faulted || at.done()) {
    await_previous();
    if (!faulted) padding.clear(p.problem, p.y);
    if (p.schedule.holds_place) hold_place(started);
    return;
  }
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  shared.decode.clear();
  shared.stages.open();
  sync_block();
  if constexpr (!V::kFused) await_previous();
  Stream<V> stream(p.problem, p.schedule, shared.stages, at, warp);
  BetweenLaunches link;
  Decode<V>::attend(p, shared.decode, at, stream, link, warp, lane);
  padding.clear(p.problem, p.y);
}
