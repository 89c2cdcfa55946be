// The block's ring in shared memory. One warp fills its slots in turn with pieces of all that the phases read from
// memory, and the workers take them in the same order.
//
//   | free | being read | landed | landed | in flight | in flight | free |
#pragma once

#include "common/slot.cuh"
#include "ptx/bulk.cuh"
#include "ptx/copy.cuh"

constexpr int kWorkerWarps = 8;
static_assert(WORKERS == kWorkerWarps * kWarp);

// A slot holds this share of what the workers take at once: 18 KB of int4 weights, or 9 KB where x leaves little room.
// Larger pieces would make the pacing coarse, and the filler would not keep up with smaller ones.
constexpr int kPiecesAtOnce = TOKENS == 8 ? 4 : 2;

template <int kSlotBytes_, int kSlots_>
struct Ring {
  static constexpr int kSlotBytes = kSlotBytes_, kSlots = kSlots_;
  // 36 KB keep memory busy. Whatever is requested beyond that only queues ahead of the activations that the blocks hand
  // to one another.
  static constexpr int kInFlight = larger((36864 + kSlotBytes / 2) / kSlotBytes, 2);
  static_assert(kSlotBytes % 128 == 0, "all slots start in one bank");
  // How far a worker may wait beyond a piece that it has seen. It waits for a barrier's parity, so the slot's earlier
  // piece must have landed, which holds for all that come kInFlight before one that has been requested.
  static constexpr int kReach = kSlots - kInFlight;

  // A place in the endless sequence of pieces.
  using Position = Slot<kSlots>;

  // Neighbouring slots that the workers borrow to hold an S. They count as empty pieces, and so do any slots that are
  // skipped because too few are left before the ring's end.
  template <class S>
  struct Loan {
    static constexpr int kCount = ceil_div<int>(sizeof(S), kSlotBytes);
    static_assert(kCount <= kSlots);
    int skipped;

    DEVICE explicit Loan(Position next) : skipped(next.index + kCount > kSlots ? kSlots - next.index : 0) {}
  };

  u8 slots[kSlots][kSlotBytes];
  Barrier landed[kSlots], released[kSlots];

  // All threads must meet between this and any use.
  DEVICE void open() {
    if (threadIdx.x >= kSlots) return;
    barrier_init(landed + threadIdx.x, 1);
    barrier_init(released + threadIdx.x, WORKERS);
    fence_async();
  }

  DEVICE const u8* await(Position piece) {
    barrier_await(landed + piece.index, piece.parity);
    return slots[piece.index];
  }

  // All lanes of a warp call this. A slot is free once the `shares` of its warps add up to kWorkerWarps. The loads from
  // it must have ended: the copy engine does not queue behind them.
  DEVICE void release(Position piece, u32 shares) { barrier_arrive_times(released + piece.index, shares); }
};

// The filler's side: a whole warp, so that its arithmetic stays in uniform registers. It waits for room and for memory,
// and for no activation but a router's scores. A piece must take it far less time than it takes memory, which is 670
// cycles on an H100.
template <class R>
class Filler {
 public:
  using Ring = R;

  DEVICE explicit Filler(R& ring) : ring_(ring) {}

  // A piece is `begin`, a `copy` for each part of it, and `end`.
  DEVICE void begin() {
    // A wait for the lap before the first passes at once.
    barrier_await(ring_.released + next_.index, next_.parity ^ 1);
    barrier_await(ring_.landed + oldest_.index, oldest_.parity);
  }
  // The same for one of many pieces of about this size. A pause before each large one leaves memory's queues shorter
  // for the hand-overs. Small ones would no longer keep memory busy.
  DEVICE void begin_paced(u32 bytes) {
    begin();
    if (bytes >= 16384) pause();
  }
  DEVICE void copy(u32 offset, const void* from, u32 bytes) {
    if (elect_one() && bytes)
      copy_bulk(ring_.slots[next_.index] + offset, from, bytes, ring_.landed + next_.index, streaming_policy());
  }
  DEVICE void end(u32 all_bytes) {
    sync_warp();
    if (elect_one()) barrier_arrive_expecting(ring_.landed + next_.index, all_bytes);
    next_.advance(), oldest_.advance();
  }

  // Answers the workers' `borrow`.
  template <class S>
  DEVICE void lend() {
    const typename R::template Loan<S> loan(next_);
#pragma unroll 1
    for (int i = -loan.skipped; i < loan.kCount; ++i) {
      const typename R::Position piece = next_;
      begin(), end(0);
      if (i < 0) ring_.release(piece, kWorkerWarps);
    }
  }

 private:
  template <class, int>
  friend class Burst;

  R& ring_;
  typename R::Position next_, oldest_ = {R::kSlots - R::kInFlight, 1};
};

// Stands in for a filler, once all its pieces have landed. It makes no pauses. Its first kMost pieces do not wait for
// memory either, and so a worker's reach must be at most kSlots - kMost until it has seen a later one.
template <class R, int kMost>
class Burst {
 public:
  using Ring = R;

  DEVICE explicit Burst(Filler<R>& filler) : filler_(filler), oldest_(filler.oldest_) { await_all_but(0); }

  DEVICE void begin_paced(u32) {
    barrier_await(filler_.ring_.released + filler_.next_.index, filler_.next_.parity ^ 1);
    if (pieces_++ >= kMost) await_all_but(R::kInFlight - 1);
    ++in_flight_;
  }
  DEVICE void copy(u32 offset, const void* from, u32 bytes) { filler_.copy(offset, from, bytes); }
  DEVICE void end(u32 all_bytes) { filler_.end(all_bytes); }

  // Waits for what the filler would have waited for. It must come before the filler's own next piece.
  DEVICE void finish() { await_all_but(R::kInFlight); }

 private:
  DEVICE void await_all_but(int pieces) {
#pragma unroll 1
    for (; in_flight_ > pieces; --in_flight_, oldest_.advance())
      barrier_await(filler_.ring_.landed + oldest_.index, oldest_.parity);
  }

  Filler<R>& filler_;
  typename R::Position oldest_;
  int pieces_ = 0, in_flight_ = R::kInFlight;
};

// What a worker carries from phase to phase.
template <class R>
struct Worker {
  R& ring;
  int warp, lane;
  typename R::Position next = {};  // the block's next piece
  u32 batches = 0, norms = 0;      // so far

  // All workers call `use` with an S in the ring. They need not wait for the filler's `lend` before that: once they
  // have met, all earlier pieces have been read, and no later one goes to these slots until they are released.
  template <class S, class Use>
  DEVICE void borrow(Use use) {
    const typename R::template Loan<S> loan(next);
    next = next.after(loan.skipped);
    sync_block();
    use(*reinterpret_cast<S*>(ring.slots[next.index]));
    fence_async();
    // Skipped slots may be among the later ones. The first slot shows that those pieces have landed, and the last that
    // all have.
    ring.await(next), ring.await(next.after(loan.kCount - 1));
#pragma unroll
    for (int i = 0; i < loan.kCount; ++i) ring.release({next.index + i, next.parity}, 1);
    next = next.after(loan.kCount);
  }
};
