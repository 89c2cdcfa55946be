// Streams one warp's strips of packed rows through its own ring in shared memory.
//
// Parameters: STRIP, the rows in a strip (16 or 32); STAGES. A block of a paged cache holds whole strips.
//
// A head's rows start at any even address, so the aligned vectors around them are copied. A strip is four runs of
// consecutive rows, placed so that the same word of each run falls into another quarter of the banks. The newest row
// is never copied, which keeps those vectors inside the cache: `insert` puts it in.
#pragma once

#include "attention/decode_work.cuh"
#include "packed/format.cuh"
#include "ptx/copy.cuh"

namespace packed {

constexpr int kKeys = KEYS, kStrip = STRIP, kStages = STAGES, kRuns = 4, kRunRows = kStrip / kRuns;

DEVICE void copy_row(u8* to, const u8* from, int bytes, int lane) {
#pragma unroll 1
  for (int i = lane; i < bytes / 2; i += kWarp) reinterpret_cast<u16*>(to)[i] = reinterpret_cast<const u16*>(from)[i];
}

template <class F>
struct Strip {
  static constexpr int kRunBytes = kRunRows * F::kBytes;
  // A head starts up to 14 bytes into a vector, and a run 8 more.
  static constexpr int kRunVectors = (kRunBytes + 14 + kRunBytes % 16 + 15) / 16;
  static constexpr int kRunStride = (kRunVectors + 1) / 4 * 4 + 2;
  Vector runs[kRuns][kRunStride];
};

// One head of a cache.
template <class F>
class Source {
 public:
  // Makes the strip that begins at this row the next one.
  DEVICE void seek(T* cache, i64 index, int lane) {
    const u8* first = F::row(cache, index);
    skew_ = kIsPaged<Variant> ? 0 : reinterpret_cast<u64>(first) % 16;
    last_ = first - skew_ + lane * 16 - kKeys * F::kBytes;
  }

  // Starts copying the next strip, as far as its first `rows` rows.
  DEVICE void request(Strip<F>& strip, int rows, int lane) {
    Vector* to = strip.runs[0] + lane;
    // After the copies, this would have to wait until they have read the address.
    last_ += kKeys * F::kBytes;
#pragma unroll
    for (int vector = 0; vector < Strip<F>::kRunVectors; vector += kWarp) {
      const int left =
          vector + lane < Strip<F>::kRunVectors ? skew_ + smaller(rows, kStrip) * F::kBytes - lane * 16 : 0;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int offset = run * Strip<F>::kRunBytes / 16 * 16 + vector * 16;
        copy_async_if(offset < left, to + run * Strip<F>::kRunStride + vector, last_ + offset);
      }
    }
  }

  DEVICE u8* row(Strip<F>& strip, int run, int index) const {
    return reinterpret_cast<u8*>(strip.runs[run]) + skew_ + run * Strip<F>::kRunBytes % 16 + index * F::kBytes;
  }

  DEVICE void insert(Strip<F>& strip, int index, const u8* from, int lane) const {
    copy_row(row(strip, index / kRunRows, index % kRunRows), from, F::kBytes, lane);
  }

 private:
  const u8* last_ = nullptr;  // the lane's first vector of the strip before the next
  int skew_ = 0;
};

struct Stage {
  Strip<Keys> keys;
  Strip<Values> values;
};

// The strips that start at rows `rows.begin`, kKeys further, and so on, below `rows.end`.
class Ring {
 public:
  Source<Keys> keys;
  Source<Values> values;

  DEVICE Ring(const Problem<Variant>& problem, const Cursor<Variant>& at, Range rows, Stage* stages, int lane)
      : stages_(stages), left_(smaller(rows.end, at.span.length - 1) - rows.begin), lane_(lane), row_(rows.begin) {
    if constexpr (kIsPaged<Variant>) {
      look_up_block(problem, at);
    } else {
      seek(problem, problem.row_index(at.sequence, at.kv_head, row_));
    }
  }

  // Asks for the next strips. They must be kStages in all before the first is taken.
  DEVICE void fill(const Problem<Variant>& problem, const Cursor<Variant>& at, int strips) {
#pragma unroll 1
    for (; strips > 0; --strips) refill(problem, at);
  }

  // Waits for the next strip. Rows that the cache does not hold are junk.
  DEVICE Stage& take() const {
    await_copies<kStages - 1>();
    sync_warp();
    return stages_[next_];
  }

  // Gives up the strip that was taken.
  template <class V>
  DEVICE void refill(const Problem<V>& problem, const Cursor<V>& at) {
    sync_warp();
    if (kIsPaged<V> ? block_ >= 0 : left_ > 0) {
      if constexpr (kIsPaged<V>) seek(problem, problem.index_in(block_, at.kv_head, row_));
      keys.request(stages_[next_].keys, left_, lane_);
      values.request(stages_[next_].values, left_, lane_);
    }
    commit_copies();
    left_ -= kKeys, row_ += kKeys;
    look_up_block(problem, at);
    if (++next_ == kStages) next_ = 0;
  }

 private:
  DEVICE void seek(const Problem<Variant>& problem, i64 index) {
    keys.seek(problem.keys, index, lane_);
    values.seek(problem.values, index, lane_);
  }

  // One refill ahead of its use, so that nothing waits for the table. It is -1 if the strip is not to be read.
  template <class V>
  DEVICE void look_up_block([[maybe_unused]] const Problem<V>& problem, [[maybe_unused]] const Cursor<V>& at) {
    if constexpr (kIsPaged<V>)
      block_ = left_ > 0 && row_ >= problem.first_held(at.span) ? problem.block_of(at.sequence, row_) : -1;
  }

  Stage* stages_;
  int left_, lane_, row_, block_ = -1, next_ = 0;
};

}  // namespace packed
