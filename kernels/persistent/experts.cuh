// The experts of one token as two phases, with the order of sums and the roundings of experts/gemv.cu. The product
// before them is their router.
//
// Parameters: those of experts/choice.cuh and experts/projection.cuh; SLOTS, the token's experts; DOWN_SLICES, into
// which the down projection cuts an expert's K.
//
//   filler      polls the scores and chooses, then requests those experts' weights for both phases
//   workers     up: an ordinary product of the router's x, whose tiles are those of all slots (up_order.cuh). A shared
//               expert's come early, and are done before the others' weights arrive
//               down: a warp takes one slice of one slot in each round, so a tile's sums stay in its block
//   finishers   learn the choice from the filler. They apply the activation, and then mix the slots' outputs
#pragma once

#include "experts/choice.cuh"
#include "experts/mix.cuh"
#include "experts/projection.cuh"
#include "persistent/product.cuh"
#include "persistent/up_order.cuh"

// What the two `ProductRecord`s lack. They have no bias, and no weights but any early tiles.
struct Routing {
  Router router;
  Projection up, down;
};

// What one expert adds to the token's output.
struct Portion {
  int slot, expert;
  float share;
};

// `Product` is that of a single token, with kUnits units in a span. `Up` is the same for the experts' format.
template <class Product, class Up, int kUnits>
class ExpertPhases {
  using W = typename Up::Weights;
  static constexpr int kSlots = SLOTS, kSlices = DOWN_SLICES;
  static constexpr int kRounds = ceil_div(kSlots * kSlices, kWorkerWarps);

  using Incoming = Arriving<1, kUnits>;
  using Sums = BatchSums<1>;
  static constexpr int kBatchTiles = 2;
  static_assert(kRounds * kBatchTiles <= Sums::kTiles);

 public:
  struct Shared {
    typename Product::Shared product;
    Staged<1, kUnits> second_spans[kWorkerWarps];
  };

  // The filler tells the finishers a layer's portions twice: by slot as soon as it has chosen, and later with their
  // shares, in the order in which they are added.
  using Choices = Briefs<Portion[kWarp], kFinishers>;

  // `layer` counts the launch's earlier routings.
  template <class R>
  DEVICE static void fill(const ProductRecord& up, const ProductRecord& down, const Routing& routing, Filler<R>& filler,
                          Choices& choices, u32 layer, Exchange& exchange) {
    const int lane = threadIdx.x % kWarp;
    const UpOrder order(up, routing.up.tiles);
    int next = order.early();
    UpOrder::Run run = order.routed_at(next);
    // Memory stands idle until the choice, and no hand-over is due for a while after it.
    Burst<R, smaller(3, R::kSlots - 2 * larger(Product::kMostPieces, Up::kMostPieces))> burst(filler);
    const auto fill_up = [&](int expert, int count) {
      Up(up).fill_whole(burst, routing.up.unit_at<W>(expert, run.tile, 0), count);
      next += count, run.tile += count, run.count -= count;
    };
    const Choice choice(routing.router, 0, lane, exchange, [&](int won, int expert) {
      // These keep memory busy while the other winners are found.
      if (won == run.slot) fill_up(expert, smaller(run.count, 2));
    });
    const int expert = choice.expert;
    tell(choices, position_of(layer, 0), {lane, expert, 0}, lane);
#pragma unroll 1
    while (next < order.size()) {
      if (run.count == 0) run = order.routed_at(next);
      fill_up(shuffle(expert, run.slot), run.count);
    }
    burst.finish();

    const Range rows = down.own_tiles();
#pragma unroll 1
    for (int tile = rows.begin; tile == rows.begin || tile < rows.end; tile += kBatchTiles) {
      fill_down(routing.down, {tile, smaller(tile + kBatchTiles, rows.end)}, filler, expert);
      // The shares would hold up the first batch's weights, and a second batch waits for them. The first may be empty.
      if (tile == rows.begin) tell(choices, position_of(layer, 1), in_order(choice, lane), lane);
    }
  }

  // The workers' part of the down projection. It calls `has_inputs` whenever a batch's first spans of x are there.
  template <class R, class HasInputs>
  DEVICE static void work(const ProductBrief& brief, Worker<R>& worker, Shared& shared, Sums& sums, Exchange& exchange,
                          HasInputs has_inputs) {
    static_assert(R::kSlots >= 2 * Up::kMostPieces, "the ring holds two jobs");
    const T* const rows = brief.record.x;
    const Range tiles = brief.tiles;
    const int k = brief.record.k, units = ceil_div<u32>(k, kUnitInputs), warp = worker.warp, lane = worker.lane;
    const auto inputs_of = [&](Pass pass, int i) {
      return typename Incoming::Span(rows + pass.slot(i, warp) * k, 0, k, pass.span(i, warp), 1, lane);
    };
    auto &first_x = shared.product.spans[warp], &second_x = shared.second_spans[warp];
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; tile += kBatchTiles) {
      Pass pass = {units, smaller(kBatchTiles, tiles.end - tile)};
      Incoming first, second;
      sums.await_room(worker.batches);
      first.request(inputs_of(pass, 0)), second.request(inputs_of(pass, 1));
#pragma unroll 1
      for (; pass.jobs() > 0; pass = pass.next()) {
        const Turn turn = pass.template turn<R>(warp);
        TileGroup<W, R, 2, true> group;
        const int own_jobs = pass.slot(1, warp) < kSlots ? 2 : 1;
        group.open(worker, turn, own_jobs, first_x.fragments(lane), second_x.fragments(lane));
        if (pass.first > 0) group.resume(worker, sums, pass.job);
        first.complete_with(second, exchange, rows, inputs_of(pass, 0), inputs_of(pass, 1));
        if (pass.job + pass.first == 0) has_inputs();
        first_x.take(first, lane), second_x.take(second, lane);
        if (pass.next().jobs() > 0) first.request(inputs_of(pass.next(), 0)), second.request(inputs_of(pass.next(), 1));
        group.finish(worker, turn, sums, pass.job, false);
        if (own_jobs < smaller(pass.jobs(), 2)) group.pass_over(worker, turn);
      }
      sums.hand_over(), ++worker.batches;
    }
  }

  // The finishers' part of both phases. It calls `is_done` after each.
  template <class Finisher, class IsDone>
  DEVICE static void finish(const ProductRecord& up, const ProductRecord& down, const Routing& routing,
                            Finisher& finisher, Choices& choices, u32 layer, Exchange& exchange, int warp,
                            IsDone is_done) {
    const int lane = threadIdx.x % kWarp;
    finish_up(up, routing.up, finisher, learn(choices, position_of(layer, 0), lane).expert, warp * kWarp + lane);
    is_done();
    const Portion portion = learn(choices, position_of(layer, 1), lane);
    finish_down(down, routing.down, finisher, portion, exchange, warp, lane);
    is_done();
  }

 private:
  // A batch of the down projection has a job for each round and tile, in that order. The workers take two jobs at once,
  // which hides the latency of each one's sums. A pass is one span of those two.
  struct Pass {
    int units, tiles;        // of an expert's tile; of the batch
    int job = 0, first = 0;  // the first of the two; the span's first unit in its slice

    // From this pass on.
    DEVICE int jobs() const { return kRounds * tiles - job; }
    DEVICE int left() const { return ceil_div<u32>(units, kSlices) - first; }
    DEVICE Pass next() const {
      return left() > kUnits ? Pass{units, tiles, job, first + kUnits} : Pass{units, tiles, job + 2};
    }

    // These are about the i-th of the two jobs. A warp without a slot has no units.
    DEVICE int tile(int i) const { return tiles == 1 ? 0 : i; }
    DEVICE int slot(int i, int warp) const {
      return u32((tiles == 1 ? job + i : job / 2) * kWorkerWarps + warp) / kSlices;
    }
    DEVICE Range span(int i, int warp) const {
      const Range slice = share(units, kSlices, u32(warp) % kSlices);
      const int begin = slice.begin + first;
      return {begin, slot(i, warp) < kSlots ? smaller(begin + kUnits, slice.end) : begin};
    }

    template <class R>
    DEVICE Turn turn(int warp) const {
      const Pieces<W, R, kUnits> pieces(left());
      const int own = warp >> pieces.shift, offset = (warp - (own << pieces.shift)) * pieces.warp_bytes;
      return {u8(kWorkerWarps >> pieces.shift), u8(own), u16(offset), 0, u16(span(0, warp).size())};
    }
  };

  // Of a layer's first or second message.
  DEVICE static Choices::Position position_of(u32 layer, u32 second) {
    return {int((2 * layer + second) % Choices::kCount), (2 * layer + second) / Choices::kCount % 2};
  }

  // By all lanes of the filler, and of the finishers.
  DEVICE static void tell(Choices& choices, typename Choices::Position at, Portion own, int lane) {
    choices.write(at, [&](Portion(&all)[kWarp]) { all[lane] = own; });
  }
  DEVICE static Portion learn(Choices& choices, typename Choices::Position at, int lane) {
    const Portion own = choices.await(at)[lane];
    return choices.release(at), own;
  }

  // Lane i gets the portion that is added i-th.
  DEVICE static Portion in_order(const Choice& choice, int lane) {
    const int place = choice.place();
    int slot = 0;
#pragma unroll
    for (int i = 1; i < kSlots; ++i) slot = shuffle(place, i) == lane ? i : slot;
    return {slot, shuffle(choice.expert, slot), shuffle(choice.share(), slot)};
  }

  // A lane works out the span of the worker warp with its number.
  template <class R>
  DEVICE static void fill_down(const Projection& down, Range batch, Filler<R>& filler, int expert) {
    const int lane = threadIdx.x % kWorkerWarps;
#pragma unroll 1
    for (Pass pass = {down.units, batch.size()}; pass.jobs() > 0; pass = pass.next()) {
      const Pieces<W, R, kUnits> pieces(pass.left());
#pragma unroll 1
      for (int i = 0; i < smaller(pass.jobs(), 2); ++i) {
        const Range span = pass.span(i, lane);
        const int tile = shuffle(expert, pass.slot(i, lane)) * down.tiles + batch.begin + pass.tile(i);
        pieces.fill_scattered(filler, down.weights, u32(tile * down.units + span.begin) * W::kUnitBytes,
                              span.size() * W::kUnitBytes);
      }
    }
  }

  // A thread has one pair of rows in a batch.
  template <class Finisher>
  DEVICE static void finish_up(const ProductRecord& p, const Projection& up, Finisher& finisher, int expert,
                               int thread) {
    static_assert(Sums::kTiles * kTilePairs == kFinishers);
    const UpOrder order(p, up.tiles);
#pragma unroll 1
    for (Range batch = {0, p.first_batch(Sums::kTiles)}; batch.begin < order.size();
         batch = {batch.end, batch.end + Sums::kTiles}) {
      const int own = batch.begin + u32(thread) / kTilePairs, end = smaller(batch.end, order.size());
      const UpOrder::Run run = order.at(smaller(own, end - 1));
      const u32 within = run.tile * kTilePairs + u32(thread) % kTilePairs,
                pair = run.slot * up.tiles * kTilePairs + within;
      const Constants constants = up.constants(shuffle(expert, run.slot), within);
      Sums& sums = finisher.await_sums();
      const u32 outputs = up.finish(sums.total(thread), constants);
      if constexpr (kHasGate) {
        if (own < end) Exchange::send(p.y + pair, T{u16(outputs)});
      } else {
        if (own < end) Exchange::send(reinterpret_cast<u32*>(p.y) + pair, outputs);
      }
      sums.give_back();
    }
  }

  // A warp takes one tile of a batch. Each group of 8 lanes finishes every fourth portion's pairs.
  template <class Finisher>
  DEVICE static void finish_down(const ProductRecord& p, const Projection& down, Finisher& finisher, Portion portion,
                                 Exchange& exchange, int warp, int lane) {
    constexpr int kGroups = kWarp / kTilePairs, kOwn = ceil_div(kSlots, kGroups);
    const Range tiles = p.own_tiles();
#pragma unroll 1
    for (int first = tiles.begin; first < tiles.end; first += kBatchTiles) {
      const int count = smaller(kBatchTiles, tiles.end - first), tile = smaller(warp, count - 1);
      const bool sends = tile == warp && lane < kTilePairs;
      const int index = tile * kTilePairs + lane % kTilePairs, pair = first * kTilePairs + index;
      const float* parts[kOwn];
      Constants constants[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const int place = smaller(i * kGroups + lane / kTilePairs, kSlots - 1);
        // A round's sums follow those of the one before, like further tiles.
        const u32 task = shuffle(portion.slot, place) * kSlices;
        parts[i] = finisher.sums().at(task % kWorkerWarps, task / kWorkerWarps * count * kTilePairs + index);
        constants[i] = down.constants(shuffle(portion.expert, place), pair);
      }
      u32 residual = 0;
      exchange.receive(p.residual, [&](auto& read) { residual = p.residual ? read(p.residual + pair) : 0; });

      Sums& sums = finisher.await_sums();
      u32 outputs[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const auto [even, odd] = Projection::linear(Sums::total<kSlices>(parts[i]), constants[i]);
        outputs[i] = pack_pair<T>(even, odd);
      }
      PairMix<T> mix;
#pragma unroll
      for (int place = 0; place < kSlots; ++place) {
        const int holder = place % kGroups * kTilePairs + lane % kTilePairs;
        mix.add(shuffle(portion.share, place), shuffle(outputs[place / kGroups], holder));
      }
      const u32 y = mix.result(p.residual, residual);
      if (sends) Exchange::send(reinterpret_cast<u32*>(p.y) + pair, y);
      if (sends && p.copy) Exchange::send(reinterpret_cast<u32*>(p.copy) + pair, y);
      sums.give_back();
    }
  }
};
