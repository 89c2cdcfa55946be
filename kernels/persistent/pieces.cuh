// How one span of one tile is cut into pieces of the ring. Each worker warp has up to kUnits units in a span.
#pragma once

#include "linear/layout.cuh"
#include "persistent/ring.cuh"

// Here and in the other phases' files, W is the weights' format: a `LaneWeightsOf`.
template <class W>
constexpr int kMostPiecesOf = W::kHasByteCodes ? 2 * kPiecesAtOnce : kPiecesAtOnce;

// As many warps as fit a slot share a piece.
template <class W, class R, int kUnits>
struct Pieces {
  static constexpr int kUnitBytes = W::kUnitBytes;

  int warp_bytes, shift;  // a piece has 2^shift warps

  // The longest slice has `left` units from that span on.
  DEVICE explicit Pieces(int left)
      : warp_bytes(smaller(left, kUnits) * kUnitBytes), shift(fits(2) + fits(4) + fits(8)) {}

  // Requests the span of `count` tiles of `tile_units` each. `span_of(warp)` gives a warp's units in the first of them,
  // counted from `weights`.
  template <class SpanOf>
  DEVICE void fill(Filler<R>& filler, const u8* weights, int count, int tile_units, SpanOf span_of) const {
    const int last = (1 << shift) - 1;
    u32 offsets[kWorkerWarps], bytes[kWorkerWarps], totals[kWorkerWarps];
#pragma unroll
    for (int warp = 0; warp < kWorkerWarps; ++warp) {
      const Range span = span_of(warp);
      offsets[warp] = u32(span.begin) * kUnitBytes, bytes[warp] = span.size() * kUnitBytes;
      totals[warp] = bytes[warp] + (warp & last ? totals[larger(warp - 1, 0)] : 0);
    }
#pragma unroll 1
    for (; count > 0; --count, weights += u32(tile_units * kUnitBytes)) {
#pragma unroll
      for (int warp = 0; warp < kWorkerWarps; ++warp) {
        if ((warp & last) == 0) filler.begin_paced((last + 1) * warp_bytes);
        filler.copy((warp & last) * warp_bytes, weights + offsets[warp], bytes[warp]);
        if ((warp & last) == last) filler.end(totals[warp]);
      }
    }
  }

  // The same for one tile whose warps' units lie apart. The lane with a warp's number knows where, and their bytes.
  // Each instruction that a layer executes takes room in the instruction cache, so nothing is unrolled.
  DEVICE void fill_scattered(Filler<R>& filler, const u8* weights, u32 offset, u32 bytes) const {
#pragma unroll 1
    for (int first = 0; first < kWorkerWarps; first += 1 << shift) {
      filler.begin();
      u32 total = 0;
#pragma unroll 1
      for (int i = 0; i < 1 << shift; ++i) {
        const u32 own_bytes = shuffle(bytes, first + i);
        filler.copy(i * warp_bytes, weights + shuffle(offset, first + i), own_bytes), total += own_bytes;
      }
      filler.end(total);
    }
  }

 private:
  DEVICE bool fits(int warps) const {
    return warps * kUnits * kUnitBytes <= R::kSlotBytes || warps * warp_bytes <= R::kSlotBytes;
  }
};
