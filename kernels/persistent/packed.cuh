// Decode attention on a packed cache (packed/decode.cuh) as a phase, for one token a sequence.
//
// Its rows do not pass through the ring as pieces: each warp copies its own, in short runs that spread them over the
// banks. So a block with work borrows slots of the ring, and keeps there all that the launch has in shared memory.
#pragma once

#include "packed/decode.cuh"
#include "persistent/first_chunk.cuh"
#include "persistent/ring.cuh"

namespace packed {

class PackedPhase {
  static_assert(kFused && kWarps == kWorkerWarps);

 public:
  // These are as in attention.cuh.
  struct Record {
    Params decode;
    int as_before;
  };
  using Start = Cursor<Variant>;
  struct Shared {};
  static constexpr int kSlotBytes = 0;

  template <class R>
  DEVICE static void fill(const Record& record, Start& start, Filler<R>& filler) {
    const Params& p = record.decode;
    if (!record.as_before) start = Start(p.problem, p.schedule);
    if (start.done()) return;
    if (!record.as_before) prefetch(p, start);
    filler.template lend<packed::Shared>();
  }

  // Follows `fill`, for the next layer. Memory has time now, and would have none just before that layer needs its rows.
  DEVICE static void look_ahead(const Record& next, const Start& start) {
    if (next.as_before && !start.done()) prefetch(next.decode, start);
  }

  template <class R>
  DEVICE static void work(const Record& record, Start& start, Worker<R>& worker, Shared&, Exchange& exchange,
                          bool faulted) {
    if (!find_first_chunk(record, start, faulted, worker.lane)) return;
    Cursor<Variant> at = start;
    if (at.done()) return;
    const Params p = record.decode;  // a copy, as in attention.cuh
    worker.template borrow<packed::Shared>(
        [&](packed::Shared& shared) { decode(p, shared, at, exchange, worker.warp, worker.lane); });
  }

 private:
  // Asks for the exact rows of the block's first chunk in L2.
  DEVICE static void prefetch(const Params& p, const Start& at) {
    if (!kHasRecent || at.chunk + 1 < at.chunks) return;
    const ExactRows rows(p.recent, p.problem, at.sequence, at.span, at.kv_head);
    if (elect_one() && rows.past_bytes()) prefetch_bulk(rows.past(), rows.past_bytes());
  }
};

}  // namespace packed
