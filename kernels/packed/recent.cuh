// The rows that format version 2 keeps in 16 bits beside the packed cache, as docs/kv-cache.md defines them. Stored
// models depend on every number here.
//
// Parameters: those of format.cuh; RECENT, the newest tokens that a query sees exactly, its own included. Version 1
// leaves it out, and has no such rows.
//
// Each KV head of a sequence has its first tokens, and then a ring. With RECENT = 8, after 30 tokens:
//
//   row        0 1 2 3 |  4  5  6  7 ... 27
//   position   0 1 2 3 | 28 29  6  7 ... 27
//
// The spare rows of the ring let a sequence go back, and let a short step write while its queries still read.
#pragma once

#include "common/slices.cuh"
#include "packed/format.cuh"
#include "ptx/copy.cuh"

#ifndef RECENT
#define RECENT 0
#endif

namespace packed {

constexpr int kRecent = RECENT, kFirst = 4, kSpare = 16, kRingRows = kRecent + kSpare, kHeadRows = kFirst + kRingRows;
constexpr bool kHasRecent = kRecent > 0;

// A token's key and value times R: what its packed rows would stand for if they lost nothing.
struct alignas(16) ExactRow {
  f16 sides[2][kPadded];
};

struct Recent {
  ExactRow* rows;         // [batch or slots, KV heads, kHeadRows]
  const ExactRow* fresh;  // [tokens, KV heads]: the step's own, unless the decode kernel makes them itself
  // In a ragged step, a row for each sequence: the slot that it reads, the one that it writes, and any more that get
  // the same, or -1.
  const int* slots;
  int slot_columns;
};

// One KV head of one sequence, during a step.
class ExactRows {
 public:
  // `only_fresh` stands in for `recent.fresh` if the step has one token.
  template <class V>
  DEVICE ExactRows(const Recent& recent, const Problem<V>& problem, int sequence, typename Problem<V>::Span span,
                   int kv_head, const ExactRow* only_fresh = nullptr)
      : step_{span.start, span.length}, kv_heads_(problem.kv_heads), slot_columns_(recent.slot_columns) {
    pool_ = recent.rows + kv_head * kHeadRows;
    slots_ = kIsPaged<V> ? recent.slots + i64(sequence) * slot_columns_ : nullptr;
    // A sequence without a past need name no slot to read.
    past_ = in_slot(kIsPaged<V> ? slots_[span.start > 0 ? 0 : 1] : sequence);
    fresh_ = only_fresh ? only_fresh : recent.fresh + problem.token_row(sequence, span, 0) * kv_heads_ + kv_head;
  }

  // Until the ring is full, a position is its own row.
  DEVICE static int row_of(int position) {
    return position < kFirst ? position : kFirst + u32(position - kFirst) % kRingRows;
  }

  // The position is one of the first, one of the step's, or less than kRecent before the step.
  DEVICE const ExactRow& operator[](int position) const {
    const ExactRow *earlier = past_ + row_of(position), *own = fresh(position);
    return *(position < step_.begin ? earlier : own);
  }

  // The same for a position before the step.
  DEVICE const ExactRow& earlier(int position) const { return past_[row_of(position)]; }

  // And for one that is also after the first rows.
  DEVICE const ExactRow& in_ring(int position) const { return past_[kFirst + u32(position - kFirst) % kRingRows]; }

  // The rows that earlier steps have filled.
  DEVICE const ExactRow* past() const { return past_; }
  DEVICE int past_bytes() const { return smaller(step_.begin, kHeadRows) * sizeof(ExactRow); }

  // The block asks for those in L2.
  DEVICE void prefetch() const {
    constexpr int kLineBytes = 128;
    for (int at = threadIdx.x * kLineBytes; at < past_bytes(); at += block_threads() * kLineBytes)
      prefetch_line(reinterpret_cast<const u8*>(past_) + at);
  }

  // Where the row of a step of one token goes, if keeping it takes no more than that. Otherwise null.
  DEVICE ExactRow* only_change() const {
    if constexpr (kIsPaged<Variant>) {
      bool is_in_place = in_slot(slots_[1]) == past_;
#pragma unroll 1
      for (int column = 2; column < slot_columns_; ++column) is_in_place &= slots_[column] < 0;
      if (!is_in_place) return nullptr;
    }
    return past_ + row_of(step_.begin);
  }

  // One whole block writes the present. Others may still be reading the past if the step has at most kSpare tokens.
  DEVICE void keep() const {
    constexpr bool kPooled = kIsPaged<Variant>;
#pragma unroll 1
    for (int column = 1; column < (kPooled ? slot_columns_ : 2); ++column) {
      if (kPooled && slots_[column] < 0) continue;
      ExactRow* present = kPooled ? in_slot(slots_[column]) : past_;
      if (present != past_) {
        copy(present, {0, smaller(step_.begin, kHeadRows)}, [&](int row) { return past_ + row; });
        sync_block();
      }
      add_fresh(present);
    }
  }

 private:
  DEVICE ExactRow* in_slot(int slot) const { return pool_ + i64(slot) * kv_heads_ * kHeadRows; }
  DEVICE const ExactRow* fresh(int position) const { return fresh_ + i64(position - step_.begin) * kv_heads_; }

  DEVICE void add_fresh(ExactRow* present) const {
    const auto source = [&](int position) { return fresh(position); };
    copy(present, {step_.begin, smaller(step_.end, kFirst)}, source);
    copy(present, {larger(larger(step_.begin, kFirst), step_.end - kRingRows), step_.end}, source);
  }

  template <class Source>
  DEVICE static void copy(ExactRow* present, Range positions, Source source) {
    constexpr int kVectors = sizeof(ExactRow) / sizeof(Vector), kAtOnce = 4;
    const int count = positions.size() * kVectors, stride = block_threads();
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kAtOnce * stride) {
      Vector held[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const u32 at = smaller(first + i * stride, count - 1);
        held[i] = reinterpret_cast<const Vector*>(source(positions.begin + at / kVectors))[at % kVectors];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (const int at = first + i * stride; at < count)
          reinterpret_cast<Vector*>(present + row_of(positions.begin + at / kVectors))[at % kVectors] = held[i];
    }
  }

  Range step_;
  int kv_heads_, slot_columns_;
  const int* slots_;
  ExactRow *pool_, *past_;
  const ExactRow* fresh_;
};

}  // namespace packed
