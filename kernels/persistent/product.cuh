// A product as a phase. It has the order of sums and the roundings of linear/gemv.cuh.
//
// A block takes a range of tiles, and each worker warp one of the finest slices of K. A warp holds one span of its
// slice of x at a time (inputs.cuh), so the weights pass through the ring in this order:
//
//   for each batch of tiles, for each span, for each tile of the batch: a piece for each group of warps
//
// A slice of one span is fetched once, and a norm needs that. The workers leave a batch's sums to the finishers
// (finish.cuh), and go on.
#pragma once

#include "linear/narrow.cuh"
#include "persistent/finish.cuh"
#include "persistent/inputs.cuh"

// At most kTokens tokens, and kUnits units in a span. Without kHasNarrow no product is narrow.
template <int kTokens, int kUnits, bool kHasNarrow>
class ProductPhase {
  static constexpr int kMostPieces = kBits == 8 ? 2 * kPiecesAtOnce : kPiecesAtOnce;  // of a span of a tile

  // So much of x leaves too few registers for the next span or a second tile.
  static constexpr bool kIsCramped = kTokens * kUnits > 32;

  using Incoming = Arriving<kTokens, kUnits>;
  using X = Staged<kTokens, kUnits>;
  using Sums = BatchSums<kTokens>;

 public:
  static constexpr int kSlotBytes = kWorkerWarps / kMostPieces * larger(kUnits, 4) * kUnitBytes;

  using Span = typename Incoming::Span;

  struct Shared {
    X spans[kWorkerWarps];
    Squares squares[2][kTokens];  // in turns, since a warp may reach the next norm before another has left this one
  };

  DEVICE explicit ProductPhase(const ProductRecord& record) : p(record) {}

  DEVICE static bool is_narrow(const ProductRecord& p) { return kHasNarrow && p.form == kNarrow; }

  // Every instruction here is taken from two workers, and the others wait for those.
  template <class R>
  DEVICE void fill(Filler<R>& filler) const {
    const u32 tile_bytes = units * (is_narrow(p) ? sizeof(NarrowUnit) * kWarp : kUnitBytes);
    const auto weights_of = [&](int tile) { return p.weights + u64(u32(tile)) * tile_bytes; };
    if (is_narrow(p)) {
      for (int tile = tiles.begin; tile < tiles.end; ++tile)
        if (elect_one()) prefetch_bulk(weights_of(tile), tile_bytes);
    } else if (widest <= kUnits) {
      // Whole slices lie together, as do the tiles.
      const int shift = Pieces<R>(widest).shift;
      u32 bytes[kMostPieces];
#pragma unroll
      for (int i = 0; i < kMostPieces; ++i)
        bytes[i] = (slice_start((i + 1) << shift) - slice_start(i << shift)) * kUnitBytes;
      const u8* from = weights_of(tiles.begin);
#pragma unroll 1
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
#pragma unroll
        for (int i = 0; i < kMostPieces && i << shift < kWorkerWarps; from += bytes[i++])
          filler.begin(), filler.copy(0, from, bytes[i]), filler.end(bytes[i]);
      }
    } else {
      for (Range batch = batch_at(tiles.begin); batch.size(); batch = batch_at(batch.end))
        for (int first = 0; first < widest; first += kUnits)
          fill_spans(filler, weights_of(batch.begin), batch.size(), first);
    }
  }

  // Where the warp finds its first span of x.
  DEVICE Span first_span(int tokens, int warp, int lane) const {
    return span_in(p.x, 0, tiles.size() ? tokens : 0, warp, lane);
  }

  // A block that was the last in the phase before finds x there, and all others wait for it. So it asks for x at once,
  // at `start`, and works everything else out meanwhile, as its caller may in `while_waiting`. It calls `has_inputs`
  // when the first span is there.
  template <class R, class WhileWaiting, class HasInputs>
  DEVICE void work(Worker<R>& worker, Shared& shared, Sums& sums, Exchange& exchange, Span start,
                   WhileWaiting while_waiting, HasInputs has_inputs) const {
    static_assert(R::kReach >= kMostPieces);
    // Two tiles at once hide the latency of each one's sums. The ring must hold them.
    constexpr int kGroup = kIsCramped ? 1 : smaller(2, R::kSlots / kMostPieces);
    const int warp = worker.warp, lane = worker.lane, tokens = start.tokens;
    Incoming incoming;
    incoming.request(start);
    typename Incoming::Row gains = {};
    if (p.gain) load_gains(gains, span_in(p.gain, 0, 1, warp, lane));
    while_waiting();
    if (!tiles.size()) return;
    X& x = shared.spans[warp];
    const int start_units = span_of(warp, 0).size();
    incoming.complete(exchange, p.x, start);
    has_inputs();
    if (p.gain)
      incoming.normalize(gains, start_units, p.inverse_k, p.epsilon, shared.squares[worker.norms++ % 2], warp, lane);
    x.take(incoming, lane);

    Range batch = batch_at(tiles.begin);
    for (int first = 0;;) {
      // After a batch's last span comes the first again.
      const int next = first + kUnits < widest ? first + kUnits : 0;
      const bool fetches = widest > kUnits && (next > 0 || batch.end < tiles.end);
      if (fetches && !kIsCramped) incoming.request(span_in(p.x, next, tokens, warp, lane));
      if (is_narrow(p)) {
        multiply_narrow(worker, x, sums, batch);
      } else {
        const Turn<R> turn = turn_at<R>(first, warp);
#pragma unroll 1
        for (int tile = 0; tile < batch.size(); tile += kGroup)
          multiply<kGroup>(worker, turn, x, sums, {tile, batch.size()});
      }
      if (next == 0) {
        sums.hand_over(worker.batches++);
        batch = batch_at(batch.end);
        if (!batch.size()) return;
      }
      if (fetches) {
        if (kIsCramped) incoming.request(span_in(p.x, next, tokens, warp, lane));
        incoming.complete(exchange, p.x, span_in(p.x, next, tokens, warp, lane));
        x.take(incoming, lane);
      }
      first = next;
    }
  }

 private:
  // How one span of one tile is cut into pieces, where the longest slice has `left` units from that span on. As many
  // warps as fit a slot share a piece.
  template <class R>
  struct Pieces {
    int warp_bytes, shift;  // a piece has 2^shift warps

    DEVICE explicit Pieces(int left)
        : warp_bytes(smaller(left, kUnits) * kUnitBytes), shift(fits(2) + fits(4) + fits(8)) {}

   private:
    DEVICE bool fits(int warps) const {
      return warps * kUnits * kUnitBytes <= R::kSlotBytes || warps * warp_bytes <= R::kSlotBytes;
    }
  };

  // A warp's part in one span of any tile.
  template <class R>
  struct Turn {
    int pieces, own_piece, offset, units;
    bool goes_on;  // from the sums of an earlier span
  };

  template <class R>
  DEVICE Turn<R> turn_at(int first, int warp) const {
    const Pieces<R> pieces(widest - first);
    const int own = warp >> pieces.shift, first_warp = own << pieces.shift;
    const int offset = widest <= kUnits ? (slice_start(warp) - slice_start(first_warp)) * kUnitBytes
                                        : (warp - first_warp) * pieces.warp_bytes;
    return {kWorkerWarps >> pieces.shift, own, offset, span_of(warp, first).size(), first > 0};
  }

  // One span of each warp, for `count` tiles.
  template <class R>
  DEVICE void fill_spans(Filler<R>& filler, const u8* weights, int count, int first) const {
    const Pieces<R> pieces(widest - first);
    const int last = (1 << pieces.shift) - 1;
    u32 offsets[kWorkerWarps], bytes[kWorkerWarps], totals[kWorkerWarps];
#pragma unroll
    for (int warp = 0; warp < kWorkerWarps; ++warp) {
      const Range span = span_of(warp, first);
      offsets[warp] = span.begin * kUnitBytes, bytes[warp] = span.size() * kUnitBytes;
      totals[warp] = bytes[warp] + (warp & last ? totals[larger(warp - 1, 0)] : 0);
    }
#pragma unroll 1
    for (; count > 0; --count, weights += u32(units * kUnitBytes)) {
#pragma unroll
      for (int warp = 0; warp < kWorkerWarps; ++warp) {
        if ((warp & last) == 0) filler.begin();
        filler.copy((warp & last) * pieces.warp_bytes, weights + offsets[warp], bytes[warp]);
        if ((warp & last) == last) filler.end(totals[warp]);
      }
    }
  }

  DEVICE Range batch_at(int tile) const { return {tile, smaller(tile + Sums::kTiles, tiles.end)}; }

  // That of `finest_slice`, without a branch.
  DEVICE u32 slice_start(u32 warp) const {
    return smaller<u32>(larger(units, kMostSlices) * warp / kMostSlices, units);
  }

  // The units of a warp's span that starts `first` units into its slice. There may be none.
  DEVICE Range span_of(int warp, int first) const {
    const int begin = slice_start(warp) + first;
    return {begin, smaller<int>(begin + kUnits, slice_start(warp + 1))};
  }

  DEVICE Span span_in(const T* rows, int first, int tokens, int warp, int lane) const {
    return Span(rows, p.x_stride, p.k, span_of(warp, first), tokens, lane);
  }

  DEVICE static void load_gains(typename Incoming::Row& gains, const Span& span) {
#pragma unroll
    for (int i = 0; i < Incoming::kVectors; ++i)
      if (i * kWarp < span.chunks) gains[i] = span.first[i * kWarp];
  }

  // Its slices are one span.
  template <class R>
  DEVICE void multiply_narrow(Worker<R>& worker, const X& x, Sums& all, Range batch) const {
    const NarrowMatrix matrix = {reinterpret_cast<const Vector*>(p.weights), 0, 0};
    all.await_room(worker.batches);
#pragma unroll 1
    for (int tile = batch.begin; tile < batch.end; ++tile) {
      const NarrowSlice<false> slice = {matrix, tile, units, span_of(worker.warp, 0), worker.lane};
      float sums[4] = {};
      ::multiply(sums, slice, slice.slice.size(), x.fragments(worker.lane));
      all.store(sums, tile - batch.begin, worker.warp, worker.lane);
    }
  }

  // Multiplies a span of x by that of the first kGroup of these tiles, or of all if they are fewer.
  template <int kGroup, class R>
  DEVICE static void multiply(Worker<R>& worker, const Turn<R>& turn, const X& x, Sums& all, Range tiles) {
    if constexpr (kGroup > 1) {
      if (tiles.size() < kGroup) return multiply<kGroup - 1>(worker, turn, x, all, tiles);
    }
    float sums[kGroup][4] = {};
    typename R::Position held[kGroup];
    const u8* from[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (turn.goes_on) all.load(sums[i], tiles.begin + i, worker.warp, worker.lane);
      held[i] = worker.next.after(turn.own_piece);
      worker.next = worker.next.after(turn.pieces);
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i) from[i] = worker.ring.await(held[i]) + turn.offset;
    const Vector* fragments = x.fragments(worker.lane);
#pragma unroll 1
    for (int left = turn.units; left > 0; --left, fragments += kUnitChunks) {
      LaneWeights weights[kGroup];
      u32 b[kUnitSteps / 2][4];
#pragma unroll
      for (int i = 0; i < kGroup; from[i++] += kUnitBytes) weights[i].load(from[i], worker.lane);
#pragma unroll
      for (int i = 0; i < kUnitSteps / 2; ++i) load_matrices(b[i], fragments + 4 * i);
#pragma unroll
      for (int step = 0; step < kUnitSteps; ++step) {
        u32 a[kGroup][4];
#pragma unroll
        for (int i = 0; i < kGroup; ++i) weights[i].expand(a[i], step);
#pragma unroll
        for (int i = 0; i < kGroup; ++i)
          mma<T>(sums[i], a[i], b[step / 2][step % 2 * 2], b[step / 2][step % 2 * 2 + 1]);
      }
    }
    all.await_room(worker.batches);
    // These stores need all that was loaded from the slots, so the releases cannot overtake those loads.
#pragma unroll
    for (int i = 0; i < kGroup; ++i) all.store(sums[i], tiles.begin + i, worker.warp, worker.lane);
    sync_warp();
#pragma unroll
    for (int i = 0; i < kGroup; ++i) worker.ring.release(held[i], turn.pieces);
  }

  const ProductRecord& p;
  const Range tiles = p.own_tiles();
  const int units = ceil_div<u32>(p.k, kUnitInputs), widest = ceil_div<u32>(units, kMostSlices);
};
