// Which experts a token goes to, and each one's share in its output. One warp works this out for one token.
//
// Parameters: ELEMENT; LANE_SCORES, the number of experts over 32, rounded up.
//
// The highest scores win, and of equal scores the lower index. A shared expert has the index after the routed ones, and
// takes every token. A token's choices are its slots: one lane holds each, the best score first and a shared expert
// last.
#pragma once

#include "common/activation.cuh"
#include "ptx/coherent.cuh"
#include "ptx/warp_max.cuh"

using T = ELEMENT;

enum Weighting {
  kSoftmaxOfWinners,
  kSoftmaxOfAll,
  kSparseMixer,  // a winner's part in a softmax over the scores within 2% of its own, better winners left out
  kGiven,        // from `weights`
  kGivenNormalized,
};

struct Router {
  const T* scores;       // [tokens, experts]
  const T* weights;      // likewise, or null
  const T* shared_gate;  // [tokens], before its sigmoid; null without a shared expert
  i64 score_stride, weight_stride, gate_stride;
  int experts, winners;
  Weighting weighting;

  DEVICE int slots() const { return winners + (shared_gate != nullptr); }
};

// A score and an expert's index as one positive integer that is larger for the better choice, NaN included. A 16-bit
// float leaves the low 13 bits of an fp32 empty, so its key fits a word.
struct Keys {
  static constexpr int kIndexBits = 13, kDropped = sizeof(T) == 2 ? kIndexBits : 0;
  static constexpr u32 kIndexMask = (1 << kIndexBits) - 1, kSign = 1u << 31;

  DEVICE static auto of(float score, int expert) {
    const u32 bits = bits_of(score + 0.f);  // the sum turns -0 into 0, which it equals
    const u32 ordered = (bits & kSign ? ~bits : bits | kSign) >> kDropped;
    if constexpr (kDropped > 0) {
      return ordered << kIndexBits | (kIndexMask - expert);
    } else {
      return u64(ordered) << kIndexBits | (kIndexMask - expert);
    }
  }
  DEVICE static int expert(u64 key) { return kIndexMask - (key & kIndexMask); }
  DEVICE static float score(u64 key) {
    const u32 ordered = u32(key >> kIndexBits) << kDropped;
    return float_of((ordered & kSign ? ordered ^ kSign : ~ordered) >> kDropped << kDropped);
  }
};

DEVICE u64 warp_largest(u64 key) {
  const u32 high = warp_largest(u32(key >> 32));
  return u64(high) << 32 | warp_largest(key >> 32 == high ? u32(key) : 0u);
}

// The link to scores whose launch has ended. They may be read before the reader's own wait.
struct Written {
  template <class Load>
  DEVICE static void receive(const void*, Load load) {
    load([](const T* from) { return load_coherent(from); });
  }
};

class Choice {
  struct Ignore {
    DEVICE void operator()(int, int) const {}
  };

 public:
  int expert;  // of this lane's slot; the shared expert's index in lanes beyond the winners

  // The `link` (common/link.cuh) brings the scores, and the shared expert's gate with them. The whole warp calls
  // `has_won(slot, expert)` as soon as it knows that winner.
  template <class Link = Written, class HasWon = Ignore>
  DEVICE Choice(const Router& router, int token, int lane, Link&& link = {}, HasWon has_won = {})
      : router_(router), token_(token), lane_(lane) {
    using Key = decltype(Keys::of(0, 0));
    T loaded[LANE_SCORES];
    link.receive(router.scores, [&](auto&& read) {
#pragma unroll
      for (int i = 0; i < LANE_SCORES; ++i)
        loaded[i] = read(router.scores + token * router.score_stride + smaller(index(i), router.experts - 1));
      gate_ = router.shared_gate ? read(router.shared_gate + token * router.gate_stride) : T{};
    });
    Key keys[LANE_SCORES];
#pragma unroll
    for (int i = 0; i < LANE_SCORES; ++i) {
      scores_[i] = to_float(loaded[i]);
      keys[i] = index(i) < router.experts ? Keys::of(scores_[i], index(i)) : 0;
    }
    // Less the last winner's key, the keys below it wrap around and so come out on top, still in their order.
    Key last = 0, own = 0;
#pragma unroll 1
    for (int slot = 0; slot < router.winners; ++slot) {
      Key best = 0;
#pragma unroll
      for (const Key key : keys) best = larger<Key>(best, key - last);
      last += warp_largest(best);
      if (lane == slot) own = last;
      has_won(slot, Keys::expert(last));
    }
    expert = wins() ? Keys::expert(own) : router.experts;
    score_ = Keys::score(own);
  }

  // How many of the token's experts have a lower index. Their outputs are added in that order.
  DEVICE int place() const {
    int lower = 0;
    for (int slot = 0; slot < router_.winners; ++slot) lower += shuffle(expert, slot) < expert;
    return lower;
  }

  DEVICE float share() const {
    const float routed = routed_share();
    return wins() ? routed : rounded<T>(sigmoid(to_float(gate_)));
  }

 private:
  DEVICE int index(int i) const { return i * kWarp + lane_; }
  DEVICE bool wins() const { return lane_ < router_.winners; }

  // The sum of exp(score - top) over the experts that `counts(score, index)` admits.
  template <class Counts>
  DEVICE float softmax_total(float top, Counts counts) const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < LANE_SCORES; ++i)
      if (index(i) < router_.experts && counts(scores_[i], index(i))) total += expf(scores_[i] - top);
    return warp_sum(total);
  }

  DEVICE float routed_share() const {
    const float top = shuffle(score_, 0), relative = wins() ? expf(score_ - top) : 0;
    switch (router_.weighting) {
      case kSoftmaxOfWinners:
        return relative / warp_sum(relative);
      case kSoftmaxOfAll:
        return relative / softmax_total(top, [](float, int) { return true; });
      case kSparseMixer:
        return sparse_mixer_share();
      default:
        const float given =
            wins() ? to_float(load_coherent(router_.weights + token_ * router_.weight_stride + expert)) : 0;
        const float total = router_.weighting == kGiven ? 1 : warp_sum(given);
        return total == 0 ? 0 : given / total;
    }
  }

  // There are two winners.
  DEVICE float sparse_mixer_share() const {
    constexpr float kNear = 0.02f;
    const int first = shuffle(expert, 0);
    float own = 0;
#pragma unroll 1
    for (int slot = 0; slot < 2; ++slot) {
      const float top = shuffle(score_, slot);
      const float total = softmax_total(top, [&](float score, int index) {
        return (slot == 0 || index != first) && !(top - score > kNear * fmaxf(fabsf(score), top));
      });
      if (lane_ == slot) own = 1 / total;
    }
    return own;
  }

  const Router& router_;
  int token_, lane_;
  float scores_[LANE_SCORES], score_;
  T gate_;
};
