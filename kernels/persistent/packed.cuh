// Decode attention on a packed cache (packed/decode.cuh) as a phase, for one token a sequence.
//
// Its packed rows do not pass through the ring as pieces: each warp copies its own, in short runs that spread them over
// the banks. So a block with work borrows slots of the ring, and keeps there all that the launch has in shared memory.
// Before that, each warp gets its first strip of exact rows in a piece, and takes it into registers.
#pragma once

#include "packed/decode.cuh"
#include "persistent/first_chunk.cuh"
#include "persistent/ring.cuh"

namespace packed {

class PackedPhase {
  static_assert(kFused && kWarps == kWorkerWarps);

  // A strip's runs start in different banks.
  static constexpr int kRunRows = 4, kRunBytes = kRunRows * sizeof(ExactRow), kStripBytes = 4 * (kRunBytes + 128);
  DEVICE static int run_offset(u32 run) { return run * (kRunBytes + 128) + run % 2 * 64 + run / 2 * 16; }

  template <class R>
  static constexpr int kPieceWarps = R::kSlotBytes >= 4 * kStripBytes   ? 4
                                     : R::kSlotBytes >= 2 * kStripBytes ? 2
                                                                        : 1;

  DEVICE static bool has_strips(const Cursor<Variant>& at) { return kSendsStrips && at.chunk + 1 == at.chunks; }

 public:
  // These are as in attention.cuh.
  struct Record {
    Params decode;
    int as_before;
  };
  using Start = Cursor<Variant>;
  struct Shared {};
  static constexpr int kSlotBytes = kSendsStrips ? kStripBytes : 0;

  template <class R>
  DEVICE static void fill(const Record& record, Start& start, Filler<R>& filler) {
    const Params& p = record.decode;
    if (!record.as_before) start = Start(p.problem, p.schedule);
    if (start.done()) return;
    if (has_strips(start)) fill_strips(p, start, filler);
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
    constexpr int kPieces = kWorkerWarps / kPieceWarps<R>;
    static_assert(!kSendsStrips || R::kReach >= kPieces);
    const bool takes_strip = has_strips(at);
    const typename R::Position piece = worker.next.after(worker.warp / kPieceWarps<R>);
    LoadedStrip strip = {};
    if (takes_strip) {
      const u8* runs = worker.ring.await(piece) + worker.warp % kPieceWarps<R> * kStripBytes;
      const auto row = [&](u32 index) -> const ExactRow& {
        return reinterpret_cast<const ExactRow*>(runs + run_offset(index / kRunRows))[index % kRunRows];
      };
      strip.load(row, 0, {0, LoadedStrip::kParts}, worker.lane);
      worker.next = worker.next.after(kPieces);
    }
    worker.template borrow<packed::Shared>([&](packed::Shared& shared) {
      // The workers have met, so those loads have ended.
      if (takes_strip) worker.ring.release(piece, kPieces);
      decode(p, shared, at, exchange, worker.warp, worker.lane, strip);
    });
  }

 private:
  template <class R>
  DEVICE static void fill_strips(const Params& p, const Start& at, Filler<R>& filler) {
    const ExactRows rows(p.recent, p.problem, at.sequence, at.span, at.kv_head);
    const ExactStrips strips(p, at);
    u32 bytes = 0;
#pragma unroll 1
    for (u32 warp = 0; warp < kWorkerWarps; ++warp) {
      const int place = warp % kPieceWarps<R>, strip = strips.first_of(warp);
      if (place == 0) filler.begin(), bytes = 0;
      if (warp < kStreamers && strip < strips.own()) {
#pragma unroll
        for (int run = 0; run < 4; ++run) {
          const ExactRow& first = rows.in_ring(exact_strip(strip).begin + run * kRunRows);
          filler.copy(place * kStripBytes + run_offset(run), &first, kRunBytes);
        }
        bytes += 4 * kRunBytes;
      }
      if (place + 1 == kPieceWarps<R>) filler.end(bytes);
    }
  }

  // Asks for the exact rows of the block's first chunk in L2.
  DEVICE static void prefetch(const Params& p, const Start& at) {
    if (!kHasRecent || at.chunk + 1 < at.chunks) return;
    const ExactRows rows(p.recent, p.problem, at.sequence, at.span, at.kv_head);
    if (elect_one() && rows.past_bytes()) prefetch_bulk(rows.past(), rows.past_bytes());
  }
};

}  // namespace packed
