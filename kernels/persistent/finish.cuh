// From the workers' sums to a product's results. Warps of their own, the finishers, do this. They have the addends and
// the addresses ready when the sums come, and the workers are asking for the next x meanwhile.
#pragma once

#include "linear/epilogue.cuh"
#include "persistent/exchange.cuh"
#include "persistent/record.cuh"
#include "persistent/ring.cuh"

constexpr int kFinisherWarps = 3, kFinishers = kFinisherWarps * kWarp;

// The sums of each slice of a batch of tiles, in shared memory. Both sides count batches from the start of the launch.
template <int kTokens>
struct BatchSums {
  static constexpr int kTiles = kTokens == 1 ? 12 : kTokens == 4 ? 6 : 4, kPairs = kTiles * kTokens * 8;

  // By slice, by the even or odd row of a pair, and by (tile, token, pair). Were a pair's rows stored together, the
  // assembler would move them to and fro in the workers' loop.
  float all[kMostSlices][2][kPairs];
  Barrier complete, taken;

  // One thread does this, and all must meet before any use.
  DEVICE void open() { barrier_init(&complete, WORKERS), barrier_init(&taken, kFinishers); }

  // The workers' side.
  DEVICE void load(float (&sums)[4], int tile, int slice, int lane) {
    each_sum(tile, slice, lane, [&](int i, const float& stored) { sums[i] = stored; });
  }
  DEVICE void store(const float (&sums)[4], int tile, int slice, int lane) {
    each_sum(tile, slice, lane, [&](int i, float& stored) { stored = sums[i]; });
  }
  DEVICE void await_room(u32 batch) { barrier_await(&taken, (batch + 1) % 2); }
  DEVICE void hand_over() { barrier_arrive(&complete); }

  // The finishers'.
  DEVICE void await(u32 batch) { barrier_await(&complete, batch % 2); }
  DEVICE const float* at(int slice, int index) const { return &all[slice][0][index]; }
  DEVICE Float2 total(int index) const { return total<kMostSlices>(at(0, index)); }
  // Of kSlices slices, from the one that `first` is `at`.
  template <int kSlices>
  DEVICE static Float2 total(const float* first) {
    Float2 total = {0, 0};
#pragma unroll
    for (int i = 0; i < kSlices; ++i) total = {total.x + first[2 * i * kPairs], total.y + first[(2 * i + 1) * kPairs]};
    return total;
  }
  DEVICE void give_back() { barrier_arrive(&taken); }

 private:
  // Of the fragment c of ptx/mma.cuh.
  template <class Visit>
  DEVICE void each_sum(int tile, int slice, int lane, Visit visit) {
    const int token = lane % 4 * 2, first = (tile * kTokens + token) * 8 + lane / 4;
    if (token >= kTokens) return;
#pragma unroll
    for (int i = 0; i < 4; i += kTokens == 1 ? 2 : 1) visit(i, all[slice][i / 2][first + i % 2 * 8]);
  }
};

// kGate is the activation of gated products.
template <int kTokens, Gate kGate>
class Finisher {
  using Sums = BatchSums<kTokens>;
  // The pairs of outputs that a thread has in a batch.
  static constexpr int kPairs = ceil_div(Sums::kPairs, kFinishers);

 public:
  DEVICE Finisher(Sums& sums, Exchange& exchange, int tokens, int thread)
      : sums_(sums), exchange_(exchange), tokens_(tokens), thread_(thread) {}

  DEVICE const Sums& sums() const { return sums_; }
  // The next batch's, which must be given back.
  DEVICE Sums& await_sums() { return sums_.await(batches_++), sums_; }

  DEVICE void finish(const ProductRecord& p) {
    const Range tiles = p.own_tiles();
    const bool gated = p.form == kGated;
#pragma unroll 1
    for (int first = tiles.begin; first < tiles.end; first += Sums::kTiles) {
      Pair pairs[kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) pairs[i] = pair_at(p, {first, tiles.end}, i);
      const auto load_residuals = [&] {
#pragma unroll
        for (Pair& pair : pairs)
          if (pair.residual) pair.addends.residual = load_coherent(pair.residual);
      };
      const auto has_gaps = [&] {
        Gaps gaps;
#pragma unroll
        for (const Pair& pair : pairs) gaps.look_at(pair.addends.residual);
        return gaps.exist();
      };
      load_residuals();
      exchange_.complete(p.residual, has_gaps, load_residuals);

      await_sums();
      u32 values[kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const Float2 total = sums_.total(smaller(thread_ + i * kFinishers, Sums::kPairs - 1));
        const u32 both = pack_pair<T>(total.x, total.y);
        values[i] = gated ? Epilogue<kGate, false, false>::of_rounded(both, pairs[i].addends)
                          : Epilogue<kNoGate, true, false>::of_rounded(both, pairs[i].addends);
      }
      const auto send = [&](auto place) {
#pragma unroll
        for (int i = 0; i < kPairs; ++i) {
          if (!pairs[i].y) continue;
          T* to = place(pairs[i].y);
          gated ? Exchange::send(to, T{u16(values[i])}) : Exchange::send(reinterpret_cast<u32*>(to), values[i]);
        }
      };
      send([](T* y) { return y; });
      if (p.copy) send([&](T* y) { return p.copy + (y - p.y); });
      sums_.give_back();
    }
  }

 private:
  struct Pair {
    T* y;  // null for a pair that does not exist
    const u32* residual;
    Addends addends;
  };

  // The thread's i-th, in a batch that begins with the first of `tiles`.
  DEVICE Pair pair_at(const ProductRecord& p, Range tiles, int i) const {
    const u32 index = thread_ + i * kFinishers;
    const int tile = index / (8 * kTokens), token = index / 8 % kTokens, pair = (tiles.begin + tile) * 8 + index % 8;
    const int column = p.form == kGated ? pair : 2 * pair;
    if (tile >= smaller(tiles.size(), Sums::kTiles) || token >= tokens_ || column >= p.width)
      return {nullptr, nullptr, {kNothing, kNothing}};
    return {p.y + (token * p.width + column),
            p.residual ? p.residual + token * p.residual_stride + pair : nullptr,
            {p.bias ? p.bias[pair] : kNothing, kNothing}};
  }

  Sums& sums_;
  Exchange& exchange_;
  int tokens_, thread_;
  u32 batches_ = 0;
};
