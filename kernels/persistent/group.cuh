// A worker warp's product of one span of x with a few neighbouring tiles, whose weights it takes from the ring.
#pragma once

#include "persistent/finish.cuh"
#include "ptx/mma.cuh"

// A warp's part in one span of any tile.
struct alignas(8) Turn {
  u8 pieces, own_piece;  // of the ring
  u16 offset;            // in its piece
  u16 first_unit, units;
};

// With kOwnInputs the second tile has an x of its own.
template <class W, class R, int kMost_, bool kOwnInputs = false>
class TileGroup {
 public:
  static constexpr int kMost = kMost_;

  // The first unit's weights, with kSteps of its steps expanded.
  template <int kSteps>
  struct Unit {
    W weights[kMost];
    u32 expanded[kSteps][kMost][4];
  };

  // Waits for the weights of the next kMost of `tiles`, or of all if they are fewer. The last stands in for absent
  // ones. `x` is where the lane finds the span's fragments.
  DEVICE void open(Worker<R>& worker, const Turn& turn, int tiles, const Vector* x, const Vector* second_x = nullptr) {
    count_ = smaller(tiles, kMost), left_ = turn.units, x_[0] = x;
    if constexpr (kOwnInputs) x_[1] = second_x;
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      held_[i] = worker.next.after(smaller(i, count_ - 1) * turn.pieces + turn.own_piece);
      from_[i] = worker.ring.await(held_[i]) + turn.offset;
      for (float& sum : sums_[i]) sum = 0;
    }
    worker.next = worker.next.after(count_ * turn.pieces);
  }

  // Starts from the sums that an earlier span has left as those of the batch's tiles from `tile` on.
  template <int kTokens>
  DEVICE void resume(const Worker<R>& worker, BatchSums<kTokens>& all, int tile) {
    static_assert(BatchSums<kTokens>::kTiles % kMost == 0);
#pragma unroll
    for (int i = 0; i < kMost; ++i) all.load(sums_[i], tile + i, worker.warp, worker.lane);
    sync_warp();
  }

  // This and `multiply_ahead` do the first unit of a span that begins its slice, if there is one.
  template <int kSteps>
  DEVICE Unit<kSteps> expand_ahead(int lane) const {
    Unit<kSteps> unit = {};
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if (left_ > 0) unit.weights[i].load(from_[i], lane);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) unit.weights[i].expand(unit.expanded[step][i], step);
    }
    return unit;
  }

  template <int kSteps>
  DEVICE void multiply_ahead(const Unit<kSteps>& unit) {
    if (left_ <= 0) return;
    multiply<kMost>([&](u32(&a)[4], int i, int step) {
      if (step >= kSteps) return unit.weights[i].expand(a, step);
#pragma unroll
      for (int r = 0; r < 4; ++r) a[r] = unit.expanded[step][i][r];
    });
    --left_;
#pragma unroll
    for (const u8*& from : from_) from += W::kUnitBytes;
  }

  // Does the other units, and leaves the sums as those of the batch's tiles from `tile` on. If it `needs_room`, the
  // last batch may still be there.
  template <int kTokens, int kCount = kMost>
  DEVICE void finish(Worker<R>& worker, const Turn& turn, BatchSums<kTokens>& all, int tile, bool needs_room) {
    if constexpr (kCount > 1) {
      if (count_ < kCount) return finish<kTokens, kCount - 1>(worker, turn, all, tile, needs_room);
    }
#pragma unroll 1
    for (; left_ > 0; --left_) {
      W weights[kCount];
#pragma unroll
      for (int i = 0; i < kCount; from_[i++] += W::kUnitBytes) weights[i].load(from_[i], worker.lane);
      multiply<kCount>([&](u32(&a)[4], int i, int step) { weights[i].expand(a, step); });
    }
    if (needs_room) all.await_room(worker.batches);
    // These stores need all that was loaded from the slots, so the releases cannot overtake those loads.
#pragma unroll
    for (int i = 0; i < kCount; ++i) all.store(sums_[i], tile + i, worker.warp, worker.lane);
    sync_warp();
#pragma unroll
    for (int i = 0; i < kCount; ++i) worker.ring.release(held_[i], turn.pieces);
  }

  // Gives up the warp's share of the next tile, in which it has no units.
  DEVICE static void pass_over(Worker<R>& worker, const Turn& turn) {
    const typename R::Position piece = worker.next.after(turn.own_piece);
    worker.ring.await(piece), worker.ring.release(piece, turn.pieces);
    worker.next = worker.next.after(turn.pieces);
  }

 private:
  // The next unit. `fragment(a, i, step)` gives the weights of the i-th tile.
  template <int kCount, class Fragment>
  DEVICE void multiply(Fragment fragment) {
    constexpr int kInputs = kOwnInputs ? kCount : 1;
    u32 b[kInputs][kUnitSteps / 2][4];
#pragma unroll
    for (int input = 0; input < kInputs; x_[input++] += kUnitChunks) {
#pragma unroll
      for (int i = 0; i < kUnitSteps / 2; ++i) load_matrices(b[input][i], x_[input] + 4 * i);
    }
#pragma unroll
    for (int step = 0; step < kUnitSteps; ++step) {
      u32 a[kCount][4];
#pragma unroll
      for (int i = 0; i < kCount; ++i) fragment(a[i], i, step);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const u32* own = b[i % kInputs][step / 2] + step % 2 * 2;
        mma<T>(sums_[i], a[i], own[0], own[1]);
      }
    }
  }

  float sums_[kMost][4] = {};
  typename R::Position held_[kMost] = {};
  const u8* from_[kMost] = {};
  const Vector* x_[1 + kOwnInputs] = {};
  int count_ = 0;
  int left_ = 0;  // units
};
