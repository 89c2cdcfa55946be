// The arguments of decode.cuh, and what follows from them for the chunk that a block is at.
#pragma once

#include "attention/decode_merge.cuh"
#include "packed/decode_ring.cuh"
#include "packed/encode.cuh"

namespace packed {

struct Params {
  Problem<Variant> problem;
  Projections<T> in;
  HeadConstants<T> constants;
  Centring centring;
  Scoring<Variant> scoring;
  Schedule<Variant> schedule;
  T* y;  // [batch, tokens, heads, head size]
  Merging<Variant, false> merging;
  Recent recent;
};

constexpr int kWarps = WARPS, kThreads = kWarps * kWarp, kStreamers = kKeys / kStrip;
constexpr bool kFused = FUSED, kGated = kFused && Head::kGated;

// The rows that one of the query tile's columns sees.
DEVICE Range visible_to(const Params& p, const Cursor<Variant>& at, int index) {
  return visible(p.problem, at.span, attention::Column(p.problem, at, index).token);
}

// The end of the rows that any column sees packed.
DEVICE int packed_end(const Params& p, const Cursor<Variant>& at) {
  return kHasRecent ? visible_to(p, at, columns_of(p.problem, at) - 1).end - kRecent : at.span.length;
}

DEVICE u8* last_row(const Params& p, const Cursor<Variant>& at, Role role) {
  const i64 last = p.problem.row_index(at.sequence, at.kv_head, at.span.length - 1);
  return role == kKey ? Keys::row(p.problem.keys, last) : Values::row(p.problem.values, last);
}

DEVICE void store_packed(const Rotated& rotated, Role role, u8* row) {
  kSame<Keys, Values> || role == kKey ? rotated.store_row<Keys>(row) : rotated.store_row<Values>(row);
}

}  // namespace packed
