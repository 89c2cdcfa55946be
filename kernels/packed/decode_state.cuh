// One warp's running softmax over strips of packed rows. Scales multiply scores and weights, never channels.
//
// Lane 4 g + t works for column t of each set of four. For the scores, keys fill the 16-wide side of the mma: the lane
// expands a quarter of the pieces of half the rows of run g % 4. For the values it expands an eighth of every row of
// run t. Those pairs are neighbouring channels, where the mma expects neighbouring keys. So each column takes two
// places on the 8-wide side, whose weights are zero for the odd and for the even channels.
//
// Exact rows (decode_exact.cuh) enter the same softmax first. A lane takes the same channels of their values.
#pragma once

#include "packed/decode_exact.cuh"
#include "packed/decode_ring.cuh"
#include "ptx/mma.cuh"

namespace packed {

constexpr int kColumns = COLUMNS, kSets = kColumns / 4, kRowPairs = kStrip / 16;

// The odd length keeps columns in different banks.
struct alignas(16) Query {
  f16 channels[kPadded + 8];
};

// One column's result for one warp's strips, still rotated.
struct WarpPartial {
  Float4 values[kPadded / 4];
  float maximum, total, padding[2];
};

class State {
  using KeyPairs = Pack<u32, kKeyCodes / 2>;

 public:
  // `tables` are as `look_up` takes them.
  DEVICE State(const Problem<Variant>& problem, const Cursor<Variant>& at, const Query* queries, u32 key_table,
               u32 value_table, int lane)
      : g_(lane / 4), t_(lane % 4), key_table_(key_table), value_table_(value_table) {
    query_row_ = reinterpret_cast<const KeyPairs*>(queries[g_ / 2 + g_ % kSets * 4].channels);
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      maximum_[set] = kNoMaximum;
      seen_[set] = visible(problem, at.span, attention::Column(problem, at, 4 * set + t_).token);
    }
  }

  // A column takes the strip that holds its own position only `as_own`, and any other only without that.
  // `need` is told of each part of `rows` before its use.
  template <class Need>
  DEVICE void add_exact(const Scoring<Variant>& scoring, const ExactStrip& rows, int strip, bool as_own, Need need) {
    float scores[4];
    need(0);
    score_exact(scores, rows);
    need(1);
    u32 weights[kSets][1];
    soften_exact(weights, scoring, scores, strip, as_own);
    weigh_exact(weights, rows, need);
  }

  // Comes between the exact rows and the packed ones. Only now are there registers for the query.
  DEVICE void turn_to_packed() {
#pragma unroll
    for (int i = 0; i < kKeyPieces; ++i) query_[i] = query_row_[key_piece(t_, i)];
    if constexpr (kHasRecent) {
#pragma unroll
      for (Range& seen : seen_) seen = {larger(seen.begin, kFirst), seen.end - kRecent};
    }
  }

  DEVICE void add(const Scoring<Variant>& scoring, const Ring& ring, Stage& stage, int first_row) {
    const int run = g_ % kRuns, row = run_row(g_ / kRuns, 0);
    const u8* keys = ring.keys.row(stage.keys, run, row);
    float scores[kRowPairs][4] = {};
    score(scores, keys);
    u32 weights[kSets][kRowPairs];
    soften(weights, scoring, scores, keys, ring.values.row(stage.values, run, row), first_row + run * kRunRows + row);
    weigh(weights, ring.values.row(stage.values, t_, 0));
  }

  DEVICE void write(WarpPartial* partials) {
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      WarpPartial& partial = partials[4 * set + t_];
#pragma unroll
      for (int distance = 4; distance < kWarp; distance *= 2) total_[set] += shuffle_xor(total_[set], distance);
      if (g_ == 0) partial.maximum = maximum_[set], partial.total = total_[set];
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        constexpr int kQuads = kValueCodes / 4;
        const float (&sums)[4] = sums_[set][i];
        partial.values[value_piece(g_, i / kQuads) * kQuads + i % kQuads] = {{sums[0], sums[1], sums[2], sums[3]}};
      }
    }
  }

 private:
  // Shares the rows out so that the lanes' loads seldom meet in a bank.
  DEVICE static constexpr int run_row(int half, int i) {
    return Keys::kHeader == 2 || kStrip == 16 ? 2 * half + i % 2 + i / 2 * 4 : 4 * half + i;
  }

  DEVICE void score(float (&scores)[kRowPairs][4], const u8* keys) const {
#pragma unroll
    for (int i = 0; i < kKeyPieces; ++i) {
#pragma unroll
      for (int pair = 0; pair < kRowPairs; ++pair) {
        const Piece<Keys> even(keys + run_row(0, 2 * pair) * Keys::kBytes, key_piece(t_, i), key_table_);
        const Piece<Keys> odd(keys + run_row(0, 2 * pair + 1) * Keys::kBytes, key_piece(t_, i), key_table_);
#pragma unroll
        for (int j = 0; j < kKeyCodes / 2; j += 2) {
          const u32* query = query_[i].at + j;
          mma<f16>(scores[pair], {even.pairs[j], odd.pairs[j], even.pairs[j + 1], odd.pairs[j + 1]}, query[0],
                   query[1]);
        }
      }
    }
  }

  // Gives the weights of each pair of rows times their values' scales.
  DEVICE void soften(u32 (&weights)[kSets][kRowPairs], const Scoring<Variant>& scoring,
                     const float (&scores)[kRowPairs][4], const u8* keys, const u8* values, int first_row) {
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      float exponents[2 * kRowPairs], scales[2 * kRowPairs], best = masked();
#pragma unroll
      for (int i = 0; i < 2 * kRowPairs; ++i) {
        const int row = run_row(0, i);
        const bool seen = u32(first_row - seen_[set].begin + row) < u32(larger(seen_[set].size(), 0));
        const float score = scores[i / 2][i % 2 * 2 + set] * (Keys::scale(keys + row * Keys::kBytes) * Keys::kStep);
        const float scale = Values::scale(values + row * Values::kBytes);
        exponents[i] = seen ? scoring.capped(score) * scoring.to_exponent : masked();
        scales[i] = seen ? scale : 0.f;
        best = fmaxf(best, exponents[i]);
      }
      raise(weights[set], set, exponents, scales, best);
    }
  }

  // Raises a set's maxima, rescales its sums, and turns exponents into weights. `best` is the lane's largest.
  template <int kPairs>
  DEVICE void raise(u32 (&weights)[kPairs], int set, const float* exponents, const float* scales, float best) {
#pragma unroll
    for (int distance = 4; distance < kWarp; distance *= 2) best = fmaxf(best, shuffle_xor(best, distance));
    const float factor = Merge(maximum_[set], best).earlier;
    total_[set] *= factor;
#pragma unroll
    for (int i = 0; i < 4 * kLaneChannels; ++i) sums_[set][i / 4][i % 4] *= factor;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const float even = fast_exp2(exponents[2 * pair] - maximum_[set]);
      const float odd = fast_exp2(exponents[2 * pair + 1] - maximum_[set]);
      total_[set] += even + odd;
      weights[pair] = pack_pair<f16>(even * scales[2 * pair], odd * scales[2 * pair + 1]);
    }
  }

  // Fetches the weights of a pair of the lane's rows of values, from the lane that scored their keys.
  template <int kPairs>
  DEVICE void fetch_weights(u32 (&b)[kSets][2], const u32 (&weights)[kSets][kPairs], int half, int pair) const {
    const u32 take_even = g_ % 2 ? 0x1044 : 0x4410, take_odd = g_ % 2 ? 0x3244 : 0x4432;
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      const u32 both = shuffle(weights[set][pair], 4 * (kRuns * half + t_) + g_ / 2);
      b[set][0] = pick_bytes(both, 0, take_even), b[set][1] = pick_bytes(both, 0, take_odd);
    }
  }

  DEVICE void weigh(const u32 (&weights)[kSets][kRowPairs], const u8* values) {
#pragma unroll
    for (int step = 0; step < 2 * kRowPairs; ++step) {
      const int half = step % 2, pair = step / 2;
      u32 b[kSets][2];
      fetch_weights(b, weights, half, pair);
#pragma unroll
      for (int i = 0; i < kValuePieces; ++i) {
        using Expanded = Piece<Values, kValueCodes>;
        const Expanded even(values + run_row(half, 2 * pair) * Values::kBytes, value_piece(g_, i), value_table_);
        const Expanded odd(values + run_row(half, 2 * pair + 1) * Values::kBytes, value_piece(g_, i), value_table_);
#pragma unroll
        for (int j = 0; j < kValueCodes / 2; j += 2) {
#pragma unroll
          for (int set = 0; set < kSets; ++set)
            mma<f16>(sums_[set][(i * kValueCodes / 2 + j) / 2],
                     {even.pairs[j], even.pairs[j + 1], odd.pairs[j], odd.pairs[j + 1]}, b[set][0], b[set][1]);
        }
      }
    }
  }

  // Two sums halve the chain of products that wait for one another.
  DEVICE void score_exact(float (&scores)[4], const ExactStrip& rows) const {
    float halves[2][4] = {};
#pragma unroll
    for (int i = 0; i < LoadedStrip::kKeyVectors; ++i) {
      const Vector query = reinterpret_cast<const Vector*>(query_row_)[t_ + 4 * i];
#pragma unroll
      for (int j = 0; j < 2; ++j) mma<f16>(halves[j], rows.keys[i][j], query.word[2 * j], query.word[2 * j + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = halves[0][i] + halves[1][i];
  }

  // Exact rows have their documented size, where levels have sqrt(P) times that and values are counted in steps.
  DEVICE void soften_exact(u32 (&weights)[kSets][1], const Scoring<Variant>& scoring, const float (&scores)[4],
                           int strip, bool as_own) {
    const float scales[2] = {kRootOfPadded / Values::kStep, kRootOfPadded / Values::kStep};
    const Range positions = exact_strip(strip);
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      const bool is_first = strip == kFirstRows, takes = is_first || (seen_[set].end <= positions.end) == as_own;
      const int begin = larger(seen_[set].begin, is_first ? 0 : seen_[set].end - kRecent);
      const int count = takes ? larger(smaller(seen_[set].end, positions.end) - begin, 0) : 0;
      float exponents[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float exponent = scoring.capped(scores[2 * i + set] * kRootOfPadded) * scoring.to_exponent;
        exponents[i] =
            u32(positions.begin + LoadedStrip::key_row(i, 4 * g_) - begin) < u32(count) ? exponent : masked();
      }
      raise(weights[set], set, exponents, scales, fmaxf(exponents[0], exponents[1]));
    }
  }

  template <class Need>
  DEVICE void weigh_exact(const u32 (&weights)[kSets][1], const ExactStrip& rows, Need need) {
    u32 b[2][kSets][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) fetch_weights(b[half], weights, half, 0);
#pragma unroll
    for (int i = 0; i < 2 * kLaneChannels; ++i) {
      constexpr int kQuads = kValueCodes / 4;
      const int half = i / kLaneChannels, quad = i % kLaneChannels;
      if (i == kLaneChannels) need(2);
#pragma unroll
      for (int set = 0; set < kSets; ++set)
        mma<f16>(sums_[set][quad], rows.values[half][quad / kQuads][quad % kQuads], b[half][set][0], b[half][set][1]);
    }
  }

  int g_, t_;
  u32 key_table_, value_table_;
  const KeyPairs* query_row_;
  KeyPairs query_[kKeyPieces];
  Range seen_[kSets];
  float maximum_[kSets], total_[kSets] = {}, sums_[kSets][kLaneChannels][4] = {};
};

}  // namespace packed
