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
#include "persistent/briefs.cuh"
#include "persistent/group.cuh"
#include "persistent/inputs.cuh"
#include "persistent/pieces.cuh"

// What a block's workers need to start (briefs.cuh).
struct ProductBrief {
  ProductRecord record;
  Range tiles;
  Turn turns[kWorkerWarps];
  int first_batch;  // at most, in tiles
};

// At most kTokens tokens, and kUnits units in a span. Without kHasDense no product is dense, and without kHasExperts
// none is the experts'.
template <class W, int kTokens, int kUnits, bool kHasDense, bool kHasExperts>
class ProductPhase {
  static constexpr int kUnitBytes = W::kUnitBytes;

  // So much of x leaves too few registers for the next span or a second tile.
  static constexpr bool kIsCramped = kTokens * kUnits > 32;

  // Of the first unit's steps, those for which there are registers while x arrives.
  static constexpr int kStepsAhead = kTokens <= 4 ? 8 : 4;

  // Likewise the whole units of a dense matrix. Only a router, which has one token, holds up the other blocks.
  static constexpr int kEarlyUnits = kTokens == 1 ? smaller(kUnits, 3) : 0;

  using Incoming = Arriving<kTokens, kUnits>;
  using Span = typename Incoming::Span;
  using X = Staged<kTokens, kUnits>;
  using Sums = BatchSums<kTokens>;

 public:
  using Weights = W;
  static constexpr int kMostPieces = kMostPiecesOf<W>;
  static constexpr int kSlotBytes = kWorkerWarps / kMostPieces * larger(kUnits, 4) * kUnitBytes;

  struct Shared {
    X spans[kWorkerWarps];
    Squares squares[2][kTokens];  // in turns, since a warp may reach the next norm before another has left this one
  };

  DEVICE ProductPhase(const ProductRecord& record, Range own_tiles) : p(record), tiles(own_tiles) {}
  DEVICE explicit ProductPhase(const ProductRecord& record) : ProductPhase(record, record.own_tiles()) {}

  DEVICE static bool is_dense(const ProductRecord& p) { return kHasDense && p.form >= kNarrow; }
  DEVICE static bool is_narrow(const ProductRecord& p) { return kHasDense && p.form == kNarrow; }

  DEVICE const u8* weights_of(int tile) const { return p.weights + u64(u32(tile)) * tile_bytes(); }

  // Every instruction here is taken from two workers, and the others wait for those.
  template <class R>
  DEVICE void fill(Filler<R>& filler) const {
    if (is_dense(p)) {
      for (int tile = tiles.begin; tile < tiles.end; ++tile)
        if (elect_one()) prefetch_bulk(weights_of(tile), tile_bytes());
    } else if (widest <= kUnits) {
      fill_whole(filler, weights_of(tiles.begin), tiles.size());
    } else {
      for (Range batch = batch_at(tiles.begin); batch.size(); batch = batch_at(batch.end)) {
        for (int first = 0; first < widest; first += kUnits) {
          Pieces<W, R, kUnits>(widest - first)
              .fill(filler, weights_of(batch.begin), batch.size(), units,
                    [&](int warp) { return span_of(warp, first); });
        }
      }
    }
  }

  // The same for `count` neighbouring tiles whose slices are one span. Those lie together.
  // The `filler` may be a `Burst`.
  template <class Fill>
  DEVICE void fill_whole(Fill& filler, const u8* from, int count) const {
    const int shift = Pieces<W, typename Fill::Ring, kUnits>(widest).shift;
    u32 bytes[kMostPieces];
#pragma unroll
    for (int i = 0; i < kMostPieces; ++i)
      bytes[i] = (slice_start((i + 1) << shift) - slice_start(i << shift)) * kUnitBytes;
#pragma unroll 1
    for (; count > 0; --count) {
#pragma unroll
      for (int i = 0; i < kMostPieces && i << shift < kWorkerWarps; from += bytes[i++])
        filler.begin_paced(bytes[0]), filler.copy(0, from, bytes[i]), filler.end(bytes[i]);
    }
  }

  // All lanes of a warp call this.
  template <class R>
  DEVICE void compose(ProductBrief& brief, int lane) const {
    copy_record(brief.record, p, lane);
    // The workers only count the experts' tiles.
    const int more = kHasExperts ? p.own_early_tiles().size() + p.own_front_tiles().size() : 0;
    if (lane == 0) brief.tiles = {tiles.begin, tiles.end + more};
    if (kHasFront && lane == 0) brief.first_batch = p.first_batch(Sums::kTiles);
    if (lane < kWorkerWarps) brief.turns[lane] = turn_at<R>(0, lane);
  }

  // It calls `has_inputs` when the first span of x is there. `Up` is this class for the experts' format.
  template <class Up, class R, class HasInputs>
  DEVICE static void work(const ProductBrief& brief, Worker<R>& worker, Shared& shared, Sums& sums, Exchange& exchange,
                          int tokens, HasInputs has_inputs) {
    if (!brief.tiles.size()) return;
    // Copies, in registers. The brief would be read again after every store to shared memory.
    const ProductRecord record = brief.record;
    const Turn turn = brief.turns[worker.warp];
    const ProductPhase phase(record, brief.tiles);
    const Range batch = phase.batch_at(phase.tiles.begin, kHasFront ? brief.first_batch : Sums::kTiles);
    if (is_dense(record)) return phase.work_dense(turn, worker, shared, sums, exchange, tokens, has_inputs);
    Group<R> group;
    X& x = shared.spans[worker.warp];
    const auto open = [&] { group.open(worker, turn, batch.size(), x.fragments(worker.lane)); };
    // The experts' x is there long before their weights.
    const bool is_up = kHasExperts && record.form == kExpertsUp;
    if (!is_up) open();
    Incoming incoming;
    phase.start(group, incoming, turn, worker, shared, sums, exchange, tokens, has_inputs);
    // Where the formats agree they share their code, which spares the instruction cache.
    if (is_up && !kSame<Up, ProductPhase>) return Up(record, phase.tiles).multiply_whole(batch, turn, worker, x, sums);
    if (is_up) open();
    phase.go_on(group, incoming, batch, turn, worker, x, sums, exchange, tokens);
  }

  // All tiles from the first `batch` on, where a slice is one span and `x` has it.
  template <class R>
  DEVICE void multiply_whole(Range batch, const Turn& turn, Worker<R>& worker, const X& x, Sums& sums) const {
    Group<R> group;
#pragma unroll 1
    for (; batch.size(); batch = batch_at(batch.end)) {
#pragma unroll 1
      for (int tile = 0; tile < batch.size(); tile += group.kMost) {
        group.open(worker, turn, batch.size() - tile, x.fragments(worker.lane));
        group.finish(worker, turn, sums, tile, tile == 0);
      }
      sums.hand_over(), ++worker.batches;
    }
  }

 private:
  // Two tiles at once hide the latency of each one's sums. The ring must hold them.
  template <class R>
  using Group = TileGroup<W, R, kIsCramped ? 1 : smaller(2, R::kSlots / kMostPieces)>;

  // Gets the first span of x, and multiplies the group by its first unit. Most of that work is to expand the weights,
  // which is done while x is on its way.
  template <class R, class HasInputs>
  DEVICE void start(Group<R>& group, Incoming& incoming, const Turn& turn, Worker<R>& worker, Shared& shared,
                    Sums& sums, Exchange& exchange, int tokens, HasInputs has_inputs) const {
    static_assert(R::kReach >= kMostPieces);
    group.multiply_ahead(receive(incoming, turn, worker, shared, sums, exchange, tokens, has_inputs,
                                 [&] { return group.template expand_ahead<kStepsAhead>(worker.lane); }));
  }

  // Brings the first span of x into shared memory. Returns what `meanwhile` gives, which runs while x is on its way.
  template <class R, class HasInputs, class Meanwhile>
  DEVICE auto receive(Incoming& incoming, const Turn& turn, Worker<R>& worker, Shared& shared, Sums& sums,
                      Exchange& exchange, int tokens, HasInputs has_inputs, Meanwhile meanwhile) const {
    const int warp = worker.warp, lane = worker.lane;
    typename Incoming::Row gains = {};
    if (p.gain) load_gains(gains, span_in(p.gain, turn, 1, lane));
    const Span span = span_in(p.x, turn, tokens, lane);
    incoming.request(span, 1);
    const auto result = meanwhile();
    // Polling before this block's own results are out would only hold those up.
    sums.await_room(worker.batches);
    incoming.complete_first(exchange, p.x, span);
    has_inputs();
    if (p.gain)
      incoming.normalize(gains, turn.units, p.inverse_k, p.epsilon, shared.squares[worker.norms++ % 2], warp, lane);
    shared.spans[warp].take(incoming, lane);
    return result;
  }

  // All the rest. The first group is open, and the loop begins with its end: every branch before that would come
  // between x and the sums.
  template <class R>
  DEVICE void go_on(Group<R>& group, Incoming& incoming, Range batch, Turn turn, Worker<R>& worker, X& x, Sums& sums,
                    Exchange& exchange, int tokens) const {
    const int warp = worker.warp, lane = worker.lane;
    int first = 0, tile = 0;  // the span's first unit in the slice, and the group's first tile in the batch
    Turn coming = turn;
    // For the same reason, nothing of these two may be hoisted.
    const auto coming_span = [&] { return span_in(p.x, coming, tokens, opaque(lane)); };
    const auto look_ahead = [&] {
      // After a batch's last span comes the first again.
      const int next = first + kUnits < widest ? first + kUnits : 0;
      if (next == 0 && batch.end == tiles.end) return;
      coming = turn_at<R>(opaque(next), opaque(warp));
      if (!kIsCramped) incoming.request(coming_span());
    };
    if (widest > kUnits) look_ahead();
#pragma unroll 1
    for (bool needs_room = false;;) {
      group.finish(worker, turn, sums, tile, needs_room);
      tile += group.kMost, needs_room = false;
      if (tile >= batch.size()) {
        tile = 0, first += kUnits;
        if (first >= widest) {
          sums.hand_over(), ++worker.batches;
          if (batch.end == tiles.end) return;
          batch = batch_at(batch.end), first = 0, needs_room = true;
        }
        if (widest > kUnits) {
          const Span span = coming_span();
          if (kIsCramped) incoming.request(span);
          incoming.complete(exchange, p.x, span);
          x.take(incoming, lane);
          turn = coming;
          look_ahead();
        }
      }
      group.open(worker, turn, batch.size() - tile, x.fragments(lane));
      if (first > 0) group.resume(worker, sums, tile);
    }
  }

  template <class R>
  DEVICE Turn turn_at(int first, int warp) const {
    const Pieces<W, R, kUnits> pieces(widest - first);
    const int own = warp >> pieces.shift, first_warp = own << pieces.shift;
    const int offset = widest <= kUnits ? (slice_start(warp) - slice_start(first_warp)) * kUnitBytes
                                        : (warp - first_warp) * pieces.warp_bytes;
    const Range span = span_of(warp, first);
    return {u8(kWorkerWarps >> pieces.shift), u8(own), u16(offset), u16(span.begin), u16(larger(span.size(), 0))};
  }

  DEVICE u32 tile_bytes() const { return units * (is_dense(p) ? sizeof(NarrowUnit) * kWarp : kUnitBytes); }

  DEVICE Range batch_at(int tile, int most = Sums::kTiles) const { return {tile, smaller(tile + most, tiles.end)}; }

  // That of `finest_slice`, without a branch.
  DEVICE u32 slice_start(u32 warp) const {
    return smaller<u32>(larger(units, kMostSlices) * warp / kMostSlices, units);
  }

  // The units of a warp's span that starts `first` units into its slice. There may be none.
  DEVICE Range span_of(int warp, int first) const {
    const int begin = slice_start(warp) + first;
    return {begin, smaller<int>(begin + kUnits, slice_start(warp + 1))};
  }

  DEVICE Span span_in(const T* rows, const Turn& turn, int tokens, int lane) const {
    return Span(rows, p.x_stride, p.k, {turn.first_unit, turn.first_unit + turn.units}, tokens, lane);
  }

  DEVICE static void load_gains(typename Incoming::Row& gains, const Span& span) {
#pragma unroll
    for (int i = 0; i < Incoming::kVectors; ++i)
      if (i * kWarp < span.chunks) gains[i] = span.first[i * kWarp];
  }

  // Its slices are one span. Its weights come from L2, and do not pass through the ring.
  template <class R, class HasInputs>
  DEVICE void work_dense(const Turn& turn, Worker<R>& worker, Shared& shared, Sums& all, Exchange& exchange, int tokens,
                         HasInputs has_inputs) const {
    const NarrowMatrix matrix = {reinterpret_cast<const Vector*>(p.weights), 0, 0};
    const Range own = {turn.first_unit, turn.first_unit + turn.units};
    const Vector* const x = shared.spans[worker.warp].fragments(worker.lane);
    Incoming incoming;
    const auto early = receive(incoming, turn, worker, shared, all, exchange, tokens, has_inputs,
                               [&] { return EarlyUnits<kEarlyUnits>({matrix, tiles.begin, units, own, worker.lane}); });
    float sums[4] = {};
    int done = early.multiply(sums, x);
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const int place = (tile - tiles.begin) % Sums::kTiles;
      const NarrowSlice<false> rest = {matrix, tile, units, {own.begin + done, own.end}, worker.lane};
      ::multiply(sums, rest, rest.slice.size(), x + done * kUnitChunks);
      if (place == 0) all.await_room(worker.batches);
      all.store(sums, place, worker.warp, worker.lane);
      if (place + 1 == Sums::kTiles || tile + 1 == tiles.end) all.hand_over(), ++worker.batches;
      done = 0;
      for (float& sum : sums) sum = 0;
    }
  }

  const ProductRecord& p;
  const Range tiles;
  const int units = ceil_div<u32>(p.k, kUnitInputs), widest = ceil_div<u32>(units, kMostSlices);
};
