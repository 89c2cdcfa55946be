// Which tiles of the experts' up projection a block takes, and in what order.
//
// Parameters: SLOTS and DOWN_SLICES (experts.cuh); FRONT_UNITS, which may be 0.
//
// A slot's tiles give the x of its down projection, whose warps go through their slices of that side by side. The
// front is the tiles that give each slice's first FRONT_UNITS units. All blocks share those. The rest goes to the
// blocks that have less of the down projection, and meanwhile the others begin theirs.
//
//   a slot's tiles   | front      | rest | front      | rest |
//   its x            | slice 0           | slice 1           |
#pragma once

#include "experts/projection.cuh"
#include "persistent/record.cuh"

class UpOrder {
  static constexpr int kSlices = DOWN_SLICES;
  static constexpr int kUnitTiles = kUnitInputs / (kHasGate ? kTilePairs : kTileRows);
  static constexpr int kFront = FRONT_UNITS * kUnitTiles;  // of one slice

 public:
  // Neighbouring tiles of one slot.
  struct Run {
    int slot, tile, count;
  };

  // One expert has this many `tiles`.
  DEVICE UpOrder(const ProductRecord& p, int tiles)
      : early_(p.own_early_tiles()), front_(p.own_front_tiles()), rest_(p.own_tiles()), tiles_(tiles) {}

  // A shared expert's early tiles come first, then the front, and then the rest.
  DEVICE int early() const { return early_.size(); }
  DEVICE int size() const { return early() + front_.size() + rest_.size(); }

  // The block's `index`-th tile, which is not early, with those that follow it both in memory and in this order.
  DEVICE Run routed_at(int index) const {
    index -= early();
    return kHasFront && index < front_.size() ? in_front(front_.begin + index)
                                              : in_rest(rest_.begin + index - front_.size());
  }

  DEVICE Run at(int index) const {
    const Run routed = routed_at(larger(index, early()));
    return index < early() ? Run{SLOTS - 1, early_.begin + index, 1} : routed;
  }

 private:
  DEVICE int slice_start(int slice) const {
    return share(ceil_div<u32>(tiles_, kUnitTiles), kSlices, slice).begin * kUnitTiles;
  }

  // These two count the tiles of all slots.
  DEVICE Run in_front(u32 place) const {
    constexpr u32 kLength = larger(kFront, 1);
    const u32 slice = place / kLength, within = place % kLength;
    return {int(slice / kSlices), slice_start(slice % kSlices) + int(within),
            smaller<int>(kFront - within, front_.end - place)};
  }

  DEVICE Run in_rest(u32 place) const {
    const u32 of_slot = tiles_ - kSlices * kFront;
    int tile = place % of_slot + kFront, end = tiles_;
#pragma unroll
    for (int slice = 1; kHasFront && slice < kSlices; ++slice) {
      const int start = slice_start(slice);
      end = tile < start ? smaller(end, start) : end;
      tile += tile < start ? 0 : kFront;
    }
    return {int(place / of_slot), tile, smaller<int>(end - tile, rest_.end - place)};
  }

  Range early_, front_, rest_;
  int tiles_;
};
