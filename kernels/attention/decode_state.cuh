// The arithmetic of decode attention: one chunk's running softmax for a query tile, spread over a block.
//
// Keys and channels fill the 16-wide side of the mma and columns the 8-wide side:
//
//   scores [keys, columns]     = K [keys, channels]  x queries [channels, columns]   a warp takes 16 keys of the tile
//   sums   [channels, columns] += V' [channels, keys] x weights [keys, columns]      a warp takes 16 channels
//
// So no sum is spread over warps. Only the best scores and the weights pass between them, through shared memory.
//
// Codes of eight bits become fragments in registers, in one of two ways. With kFolded they enter the products as they
// are, in fp16 for either T: the keys' scales are folded into the queries, and the values' into the output. Otherwise
// each is scaled and rounded, which takes three times the instructions and gives the bits that a cache of floats would.
#pragma once

#include "attention/decode_stream.cuh"

namespace attention {

// The gates of a query tile's outputs, after their sigmoid. Without gates this takes no room.
template <class V, bool kGated = V::Head::kGated>
struct Gates {};
template <class V>
struct Gates<V, true> {
  typename V::T gates[V::kColumns * V::kHead];
};

// The scales of a KV head's keys and values, if the cache holds codes.
template <class V, Code kCode = V::kCode>
struct HeadScales {
  Float2 scales[2][V::kHead / 2];
  float score_factors[V::kColumns];  // with kFolded; see `fold`
};
template <class V>
struct HeadScales<V, Code::None> {};

template <class V>
struct DecodeShared : Gates<V>, HeadScales<V> {
  using T = typename V::T;

  // One head's vector, zero-padded to whole steps. The odd length keeps the rows of a matrix in different banks.
  struct Row {
    Vector chunks[2 * Tile<V>::kHeadSteps + 1];
  };

  static constexpr int kNewest = V::kFused ? V::kTokens : 0;

  // Absent columns hold junk, which stays in those columns.
  Row queries[V::kColumns];
  // What follows the cache's keys, and its values: with kFused this step's own, and then a row of zeros.
  Row beyond[2][kNewest + 1];
  T weights[V::kTilesAtOnce][V::kColumns][V::kKeys + 8];
  // Each warp's best scores for a pair of columns.
  Float2 best[V::kTilesAtOnce][V::kColumns / 8][Tile<V>::kKeySteps][4];
  u32 is_last, padding[3];

  // Writes the zeros, which nothing else touches. The block must meet before it uses them.
  DEVICE void clear() {
    constexpr int kChunks = 2 * Tile<V>::kHeadSteps;
    static_assert(2 * kChunks <= kDecodeThreads);
    const u32 index = kDecodeThreads - 1 - threadIdx.x;
    if (index < 2 * kChunks) beyond[index / kChunks][kNewest].chunks[index % kChunks] = Vector{};
    if (V::kHead % 16 && index < V::kColumns) queries[index].chunks[kChunks - 1] = Vector{};
  }

  // Where a matrix finds row i of a tile's `run`, which lies at `first`. The tile holds `rows` rows of the cache.
  DEVICE const Vector* row_at(const Vector* first, bool values, int rows, int i, int run) const {
    const int excess = run * Tile<V>::kRunRows - rows + i;
    const Vector* other = beyond[values][smaller<u32>(excess, kNewest)].chunks;
    return excess < 0 ? first + i * Tile<V>::kRowVectors : other;
  }
};

// The type in which the tensor cores multiply.
template <class T, bool kFolded>
struct OperandOf {
  using Type = T;
};
template <class T>
struct OperandOf<T, true> {
  using Type = f16;
};

// One thread's part. Lane 4 g + t has columns 2 t and 2 t + 1 of each of kGroups groups of 8.
template <class V, int kGroups>
struct DecodeState {
  using T = typename V::T;
  using Shared = DecodeShared<V>;
  using Operand = typename OperandOf<T, V::kFolded>::Type;
  static constexpr int kHeadSteps = Tile<V>::kHeadSteps, kKeySteps = Tile<V>::kKeySteps, kWarps = kDecodeWarps;
  static constexpr int kWarpSteps = (kHeadSteps + kWarps - 1) / kWarps;
  static constexpr bool kCoded = V::kCode != Code::None, kExpanded = kCoded && !V::kFolded;
  static_assert(!kCoded || (kCodeBits<V::kCode> == 8 && V::kHead % 16 == 0), "a row of codes is whole vectors");
  static_assert(kKeySteps <= kWarps && kKeySteps % 2 == 0,
                "a warp scores one step of keys; weights load in pairs of steps");

  float maximum[kGroups][2];
  float totals[kGroups][4] = {};
  float sums[kWarpSteps][kGroups][4] = {};
  float factors[V::kTilesAtOnce][kGroups][2];  // for the sums before each tile that has been scored
  Range seen[kGroups][2];                      // the keys that each column may see

  const T* bias_rows[kGroups][2];

  DEVICE DecodeState(const Problem<V>& problem, const Scoring<V>& scoring, const Cursor<V>& at, int lane) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      maximum[i / 2][i % 2] = kNoMaximum;
      seen[i / 2][i % 2] = visible(problem, at.span, Column<V>(problem, at, column_at(i, lane)).token);
      if constexpr (V::kBiased) {
        const Column<V> column(problem, at, smaller(column_at(i, lane), columns_of(problem, at) - 1));
        bias_rows[i / 2][i % 2] = scoring.bias.row(at.sequence, column.head, column.token);
      }
    }
  }

  DEVICE static int column_at(int i, int lane) { return i / 2 * 8 + lane % 4 * 2 + i % 2; }

  // Of the sums in rows g and g + 8 (`half`) of the warp's `step`-th fragment.
  DEVICE static int channel_at(int step, int half, int warp, int lane) {
    return (warp + step * kWarps) * 16 + (kCoded ? lane / 4 * 2 + half : half * 8 + lane / 4);
  }

  // The runs whose rows a lane addresses in `score` and in `weigh`.
  DEVICE static int key_run(int lane) { return kExpanded ? lane / 4 : lane % 8; }
  DEVICE static int value_run(int lane) { return lane % 8; }

  // One warp multiplies a column's query by the keys' scales, and by the power of two that brings its largest channel
  // near 1000, well inside fp16's range; the scores are divided by that again. Of each 16 channels it puts the first
  // two of every four before the others, which is the order in which the keys' codes reach the fragments.
  DEVICE static void fold(Shared& shared, int column, const CacheScales& scales, int kv_head, int lane) {
    constexpr int kPairs = V::kHead / 2, kLanePairs = ceil_div(kPairs, kWarp);
    u32* pairs = reinterpret_cast<u32*>(&shared.queries[column]);
    Float2 scaled[kLanePairs];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const int pair = smaller(lane + i * kWarp, kPairs - 1), channel = kv_head * V::kHead + 2 * pair;
      scaled[i] = {low_of<T>(pairs[pair]) * scales.of(false, channel),
                   high_of<T>(pairs[pair]) * scales.of(false, channel + 1)};
      largest = fmaxf(largest, fmaxf(fabsf(scaled[i].x), fabsf(scaled[i].y)));
    }
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) largest = fmaxf(largest, shuffle_xor(largest, distance));
    const u32 exponent = larger(bits_of(largest) >> 23, 10u) - 9;  // biased, and that of largest / 512
    const float factor = float_of((254 - exponent) << 23);
    sync_warp();
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const int pair = lane + i * kWarp;
      if (pair < kPairs)
        pairs[pair / 8 * 8 + pair % 8 / 2 + pair % 2 * 4] = pack_pair<f16>(scaled[i].x * factor, scaled[i].y * factor);
    }
    if (lane == 0) shared.score_factors[column] = float_of(exponent << 23);
  }

  // A warp's 16 keys of a tile.
  struct KeyRows {
    const Vector* rows[1 + kExpanded];
    u32 codes[4];

    KeyRows() = default;
    DEVICE KeyRows(const Shared& shared, const Vector* keys, int cached, int warp, int lane) {
#pragma unroll
      for (int i = 0; i <= kExpanded; ++i)
        rows[i] = shared.row_at(keys, false, cached, 2 * warp + (kExpanded ? i : lane / 8 % 2), key_run(lane));
    }

    DEVICE void load(u32 (&a)[4], [[maybe_unused]] const Shared& shared, int step, int lane) {
      if constexpr (V::kFolded) {
        // One load has two steps of channels. A register holds four neighbouring channels, as `fold` expects.
        if (step % 2 == 0) load_matrices(codes, rows[0] + smaller(step + lane / 16, kHeadSteps - 1));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const u32 word = codes[step % 2 * 2 + half];
          a[half] = halves_of<V::kCode, 0, 1>(word), a[2 + half] = halves_of<V::kCode, 2, 3>(word);
        }
      } else if constexpr (kCoded) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int pair = step * 8 + i / 2 * 4 + lane % 4;
          const Float2 codes = decode_pair<V::kCode>(reinterpret_cast<const u16*>(rows[i % 2])[pair], 0);
          a[i] = pack_pair<T>(codes.x * shared.scales[0][pair].x, codes.y * shared.scales[0][pair].y);
        }
      } else {
        load_matrices(a, rows[0] + Tile<V>::chunk_at(step, lane / 16));
      }
    }
  };

  // For kCount tiles in a row: where the lane's run lies, and how many rows of the cache the tile holds. Taking two at
  // once changes no sum. Their latencies overlap, and the block meets half as often.
  template <int kCount>
  struct Held {
    const Vector* runs[kCount];
    int cached[kCount];
  };

  // Scores the tiles' keys and leaves their weights in shared memory. The block meets once inside.
  template <int kCount>
  DEVICE void score(const Scoring<V>& scoring, Shared& shared, const Held<kCount>& keys, int first_key, int warp,
                    int lane) {
    float scores[kCount][kGroups][4] = {};
    Float2 best[kCount * kGroups];
    if (warp < kKeySteps) {
      multiply_keys(scores, shared, keys, warp, lane);
#pragma unroll
      for (int i = 0; i < kCount * kGroups; ++i) {
        float (&s)[4] = scores[i / kGroups][i % kGroups];
        mask(s, scoring, shared, i % kGroups,
             first_key + i / kGroups * V::kKeys + lane / 4 * Tile<V>::kRunRows + 2 * warp, lane);
        best[i] = {fmaxf(s[0], s[2]), fmaxf(s[1], s[3])};
      }
      share_best<8>(best);
#pragma unroll
      for (int i = 0; i < kCount * kGroups; ++i)
        if (lane < 4) shared.best[i / kGroups][i % kGroups][warp][lane] = best[i];
    }
    sync_block();
#pragma unroll
    for (int i = 0; i < kCount * kGroups; ++i)
      best[i] = shared.best[i / kGroups][i % kGroups][lane / 4 % kKeySteps][lane % 4];
    share_best<kKeySteps>(best);
#pragma unroll
    for (int tile = 0; tile < kCount; ++tile) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const int group = i / 2, c = i % 2;
        const Float2 own = best[tile * kGroups + group];
        factors[tile][group][c] = scoring.raise(maximum[group][c], c ? own.y : own.x);
        if (warp >= kKeySteps) continue;
        Operand* weights = reinterpret_cast<Operand*>(shared.weights[tile][column_at(i, lane)]) + warp * 16 + lane / 4;
        weights[0] = from_float<Operand>(scoring.weight(scores[tile][group][c], maximum[group][c]));
        weights[8] = from_float<Operand>(scoring.weight(scores[tile][group][c + 2], maximum[group][c]));
      }
    }
  }

  // For each tile: rescales the sums, adds its values times their weights to them, and the weights to the totals.
  template <int kCount>
  DEVICE void weigh(const Shared& shared, const Held<kCount>& values, int warp, int lane) {
    if (warp >= kHeadSteps) return;
#pragma unroll
    for (int tile = 0; tile < kCount; ++tile) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const int group = i / 2, c = i % 2;
        const float factor = factors[tile][group][c];
        totals[group][c] *= factor;
#pragma unroll
        for (int step = 0; step < kWarpSteps; ++step)
          sums[step][group][c] *= factor, sums[step][group][c + 2] *= factor;
      }
      multiply_values(shared, tile, values.runs[tile], values.cached[tile], warp, lane);
    }
  }

 private:
  // Gives each lane the largest of the values of kRows neighbouring g.
  template <int kRows, int kCount>
  DEVICE static void share_best(Float2 (&best)[kCount]) {
#pragma unroll
    for (int distance = 4; distance < 4 * kRows; distance *= 2) {
#pragma unroll
      for (Float2& own : best)
        own = {fmaxf(own.x, shuffle_xor(own.x, distance)), fmaxf(own.y, shuffle_xor(own.y, distance))};
    }
  }

  template <int kCount>
  DEVICE static void multiply_keys(float (&scores)[kCount][kGroups][4], const Shared& shared, const Held<kCount>& keys,
                                   int warp, int lane) {
    KeyRows own[kCount];
#pragma unroll
    for (int tile = 0; tile < kCount; ++tile)
      own[tile] = KeyRows(shared, keys.runs[tile], keys.cached[tile], warp, lane);
    // Shared memory's speed is the limit here, so each load takes two steps of the queries.
    u32 b[kGroups][4];
#pragma unroll
    for (int step = 0; step < kHeadSteps; ++step) {
      u32 a[kCount][4];
#pragma unroll
      for (int tile = 0; tile < kCount; ++tile) own[tile].load(a[tile], shared, step, lane);
      const int chunk = 2 * step + (step + 1 < kHeadSteps ? lane / 8 : lane / 8 % 2);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (step % 2 == 0) load_matrices(b[group], &shared.queries[group * 8 + lane % 8].chunks[chunk]);
#pragma unroll
        for (int tile = 0; tile < kCount; ++tile)
          mma<Operand>(scores[tile][group], a[tile], b[group][step % 2 * 2], b[group][step % 2 * 2 + 1]);
      }
    }
  }

  // Turns a lane's products for a group of columns, with `key` and the next, into scores.
  DEVICE void mask(float (&s)[4], const Scoring<V>& scoring, [[maybe_unused]] const Shared& shared, int group, int key,
                   [[maybe_unused]] int lane) const {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int at = key + c / 2;
      const bool is_seen = at >= seen[group][c % 2].begin && at < seen[group][c % 2].end;
      if constexpr (V::kFolded) s[c] *= shared.score_factors[column_at(2 * group + c % 2, lane)];
      s[c] = is_seen ? scoring.capped(s[c]) : masked();
      if constexpr (V::kBiased) s[c] = scoring.bias.logit(s[c], is_seen ? to_float(bias_rows[group][c % 2][at]) : 0);
    }
  }

  DEVICE void multiply_values(const Shared& shared, int tile, const Vector* values, int rows, int warp, int lane) {
    const u32 ones[4] = {kOnes<Operand>, kOnes<Operand>, kOnes<Operand>, kOnes<Operand>};
    u32 b[kGroups][4];
    [[maybe_unused]] u32 codes[kWarpSteps][4];
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (step % 2 == 0)
          load_matrices(b[group], &shared.weights[tile][group * 8 + lane % 8][step * 16 + lane / 8 * 8]);
        mma<Operand>(totals[group], ones, b[group][step % 2 * 2], b[group][step % 2 * 2 + 1]);
      }
      const Vector* row = shared.row_at(values, true, rows, 2 * step + lane / (kCoded ? 8 : 16), value_run(lane));
#pragma unroll
      for (int i = 0; i < kWarpSteps; ++i) {
        if (warp + i * kWarps >= kHeadSteps) break;
        u32 a[4];
        if constexpr (kCoded) {
          // One load has two steps of keys. A register then holds two channels of two keys.
          if (step % 2 == 0) load_matrices_transposed(codes[i], row + warp + i * kWarps);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const u32 word = codes[i][step % 2 * 2 + half];
            if constexpr (V::kFolded) {
              a[2 * half] = halves_of<V::kCode, 0, 2>(word), a[2 * half + 1] = halves_of<V::kCode, 1, 3>(word);
            } else {
              const Float2 scale = shared.scales[1][channel_at(i, 0, warp, lane) / 2];
              const Float2 even = decode_pair<V::kCode>(word, 0), odd = decode_pair<V::kCode>(word, 1);
              a[2 * half] = pack_pair<T>(even.x * scale.x, odd.x * scale.x);
              a[2 * half + 1] = pack_pair<T>(even.y * scale.y, odd.y * scale.y);
            }
          }
        } else {
          load_matrices_transposed(a, row + Tile<V>::chunk_at(warp + i * kWarps, lane / 8 % 2));
        }
#pragma unroll
        for (int group = 0; group < kGroups; ++group)
          mma<Operand>(sums[i][group], a, b[group][step % 2 * 2], b[group][step % 2 * 2 + 1]);
      }
    }
  }
};

}  // namespace attention
