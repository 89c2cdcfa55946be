// Split-KV attention for a few tokens, on tensor cores, in the order of softmax.cuh.
//
// A block works through its chunks of keys (decode_work.cuh), which arrive through a ring (decode_stream.cuh). For each
// it loads the queries and runs a softmax (decode_state.cuh). The last block to finish a chunk of a query tile merges
// them all (decode_merge.cuh).
//
// With kFused a sequence has at most kTokens tokens, and the block does prepare.cu's work for them. Where that is one,
// it also applies any gates. Otherwise `in.q` holds prepared queries and the cache is complete.
//
// Early reads: the spans, the tasks and the fault; with kFused, also the positions, the scales, the block table and the
// cache rows of earlier steps.
#pragma once

#include "attention/decode_merge.cuh"
#include "attention/decode_state.cuh"

namespace attention {

template <class V>
struct DecodeParams {
  Problem<V> problem;
  Projections<typename V::T> in;
  HeadConstants<typename V::T> constants;
  Scoring<V> scoring;
  Schedule<V> schedule;
  typename V::T* y;  // [batch, tokens, heads, head size]
  Merging<V> merging;
  CacheScales scales;
};

// For query tiles of up to kGroups groups of 8 columns.
template <class V, int kGroups = V::kColumns / 8>
class Decode {
  using T = typename V::T;
  using Head = typename V::Head;
  using Lanes = typename Head::Lanes;
  using State = DecodeState<V, kGroups>;
  static constexpr int kHead = V::kHead, kWarps = kDecodeWarps;

 public:
  using Params = DecodeParams<V>;
  using Shared = DecodeShared<V>;

  // All kDecodeThreads threads of a block call this, after `shared.clear()`. `link` is as in common/link.cuh.
  template <class Tiles, class Link>
  DEVICE static void attend(const Params& p, Shared& shared, Cursor<V>& at, Tiles& stream, Link& link, int warp,
                            int lane) {
    for (; !at.done(); at.next_chunk(p.problem, p.schedule)) {
      // A ragged step's query tiles are often narrow (paged_work.cu).
      if constexpr (V::kIsPhase && kIsPaged<V> && kGroups > 1) {
        if (columns_of(p.problem, at) <= 8) {
          Decode<V, 1>::take_chunk(p, shared, at, stream, link, warp, lane);
          continue;
        }
      }
      take_chunk(p, shared, at, stream, link, warp, lane);
    }
  }

  template <class Tiles, class Link>
  DEVICE static void take_chunk(const Params& p, Shared& shared, const Cursor<V>& at, Tiles& stream, Link& link,
                                int warp, int lane) {
    State state(p.problem, p.scoring, at, lane);
    const auto locate = [&](int tile) { stream.locate(at, tile, State::key_run(lane), State::value_run(lane)); };
    locate(at.tiles.begin);
    if constexpr (State::kCoded) load_scales(p, at, shared);
    if constexpr (V::kFused && V::kTokens == 1) {
      prepare_token(p, at, shared, link, warp, lane);
    } else if constexpr (V::kFused) {
      prepare_tokens(p, at, shared, link, warp, lane);
    } else {
      load_queries(p, at, shared);
    }
    if constexpr (V::kFolded) fold_queries(p, at, shared, warp, lane);
    for (int tile = at.tiles.begin; tile < at.tiles.end;) {
      // Hoisted out of this loop, all that follows from the lane would come between the queries and their scores.
      const int own = V::kIsPhase ? opaque(lane) & (kWarp - 1) : lane;
      if (Tiles::kAtOnce > 1 && tile + Tiles::kAtOnce <= at.tiles.end) {
        add_tiles<Tiles::kAtOnce>(p, shared, at, tile, state, stream, warp, own);
      } else {
        add_tiles<1>(p, shared, at, tile, state, stream, warp, own);
      }
      if (tile == at.tiles.end) write<Link>(p, at, state, shared, warp, own);
      sync_block();
      stream.release(true);
      if (tile < at.tiles.end) locate(tile);
    }
    if (at.chunks > 1) merge<Link>(p, at, shared);
  }

 private:
  // Where a lane's columns go. The last stands in for absent ones, so that nothing has to branch.
  struct Outputs {
    T* rows[2 * kGroups];
    int heads[2 * kGroups];

    DEVICE Outputs(const Params& p, const Cursor<V>& at, int lane) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const Column<V> column(p.problem, at, smaller(State::column_at(i, lane), columns_of(p.problem, at) - 1));
        rows[i] = p.y + column.offset(p.problem, at), heads[i] = column.head;
      }
    }
  };

  // Takes the tiles from `tile` on, and moves that past them. Their values are still to be released.
  template <int kCount, class Tiles>
  DEVICE static void add_tiles(const Params& p, Shared& shared, const Cursor<V>& at, int& tile, State& state,
                               Tiles& stream, int warp, int lane) {
    const auto take = [&](bool values, int run) {
      typename State::template Held<kCount> held;
#pragma unroll
      for (int i = 0; i < kCount; ++i) held.cached[i] = cached_rows(p.problem, at, tile + i, run);
      stream.take(held.runs, values, run);
      return held;
    };
    state.score(p.scoring, shared, take(false, State::key_run(lane)), tile * V::kKeys, warp, lane);
    stream.release(false);
    state.weigh(shared, take(true, State::value_run(lane)), warp, lane);
    tile += kCount;
  }

  DEVICE static void load_scales(const Params& p, const Cursor<V>& at, Shared& shared) {
    for (int i = threadIdx.x; i < 2 * kHead; i += kDecodeThreads)
      reinterpret_cast<float*>(shared.scales)[i] = p.scales.of(i >= kHead, at.kv_head * kHead + i % kHead);
  }

  DEVICE static void fold_queries(const Params& p, const Cursor<V>& at, Shared& shared, int warp, int lane) {
    // With kFused each warp takes the queries that it has prepared.
    V::kFused ? sync_warp() : sync_block();
    for (int column = warp; column < V::kColumns; column += kWarps) {
      if (column < columns_of(p.problem, at)) {
        State::fold(shared, column, p.scales, at.kv_head, lane);
      } else if (lane == 0) {
        shared.score_factors[column] = 0;
      }
    }
  }

  DEVICE static void load_queries(const Params& p, const Cursor<V>& at, Shared& shared) {
    const int columns = columns_of(p.problem, at);
    for (int i = threadIdx.x; i < columns * (kHead / 8); i += kDecodeThreads) {
      const Column<V> column(p.problem, at, i / (kHead / 8));
      const T* query = p.in.q + column.row(p.problem, at) * p.in.q_stride + column.head * kHead;
      shared.queries[i / (kHead / 8)].chunks[i % (kHead / 8)] = reinterpret_cast<const Vector*>(query)[i % (kHead / 8)];
    }
  }

  // Puts the token's queries, key and value into shared memory, normalised and rotated. The warps take them in turn.
  // The block that holds the last chunk also appends the key and the value to the cache.
  template <class Link>
  DEVICE static void prepare_token(const Params& p, const Cursor<V>& at, Shared& shared, Link& link, int warp,
                                   int lane) {
    const Problem<V>& problem = p.problem;
    const int columns = columns_of(problem, at);
    // With one token a sequence, a rectangular step has that of sequence b in row b.
    const int row = kIsPaged<V> ? problem.token_row(at.sequence, at.span, 0) : at.sequence;
    const Head transform(p.constants, row, at.span.start, lane);
    const i64 appended = problem.row_index(at.sequence, at.kv_head, at.span.start);
    Lanes vectors[kGroups + 1] = {};
    [[maybe_unused]] Lanes gates[kGroups] = {};
    const T* from[kGroups + 1];
#pragma unroll
    for (int i = 0; i <= kGroups; ++i) {
      const int index = warp + i * kWarps;
      const bool is_query = i < kGroups && index < columns, is_key = index == columns;
      const i64 stride = is_query ? p.in.q_stride : is_key ? p.in.k_stride : p.in.v_stride;
      const int head = is_query ? Column<V>(problem, at, index).head * Head::kQuerySpacing : at.kv_head * kHead;
      from[i] = (is_query ? p.in.q : is_key ? p.in.k : p.in.v) + row * stride + head;
    }
    link.receive(p.in.q, [&](auto& read) {
#pragma unroll
      for (int i = 0; i <= kGroups; ++i) {
        const int index = warp + i * kWarps;
        if (index < columns + 2) vectors[i] = Lanes::load(from[i], lane, read);
        if (Head::kGated && i < kGroups && index < columns) gates[i] = Lanes::load(from[i] + kHead, lane, read);
      }
    });
    if constexpr (Head::kGated) {
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        if (warp + i * kWarps >= columns) break;
        gates[i].sigmoids().store(shared.gates + (warp + i * kWarps) * kHead, lane);
      }
    }
#pragma unroll
    for (int i = 0; i <= kGroups; ++i) {
      const int index = warp + i * kWarps;
      if (index >= columns + 2) break;
      if (index <= columns) transform.apply(vectors[i], index == columns, lane);
      if (index < columns) {
        vectors[i].store(reinterpret_cast<T*>(&shared.queries[index]), lane);
      } else {
        keep(p, at, vectors[i], index > columns, shared, 0, appended, lane);
      }
    }
  }

  // The same for several tokens. A warp takes the key and the value of one, and its turns of the queries.
  template <class Link>
  DEVICE static void prepare_tokens(const Params& p, const Cursor<V>& at, Shared& shared, Link& link, int warp,
                                    int lane) {
    static_assert(V::kTokens <= kWarps && !Head::kGated);
    const Problem<V>& problem = p.problem;
    const int columns = columns_of(problem, at), stored = at.span.length - at.span.start;
    const auto row_of = [&](int token) { return problem.token_row(at.sequence, at.span, token); };
    const auto head_of = [&](int token) { return Head(p.constants, row_of(token), at.span.start + token, lane); };
    // A warp without a token or a query of its own loads the last one.
    const int token = smaller(warp, stored - 1);
    const auto column_at = [&](int i) { return Column<V>(problem, at, smaller(warp + i * kWarps, columns - 1)); };
    const Column<V> own[2] = {column_at(0), column_at(kGroups - 1)};
    const Head for_key = head_of(token), for_queries[2] = {head_of(own[0].token), head_of(own[1].token)};
    const i64 appended = problem.row_index(at.sequence, at.kv_head, at.span.start + token);
    Lanes key, value, queries[kGroups];
    link.receive(p.in.q, [&](auto& read) {
      key = Lanes::load(p.in.k + row_of(token) * p.in.k_stride + at.kv_head * kHead, lane, read);
      value = Lanes::load(p.in.v + row_of(token) * p.in.v_stride + at.kv_head * kHead, lane, read);
#pragma unroll
      for (int i = 0; i < kGroups; ++i)
        queries[i] = Lanes::load(p.in.q + row_of(own[i].token) * p.in.q_stride + own[i].head * kHead, lane, read);
    });
    for_key.apply(key, true, lane);
#pragma unroll
    for (int i = 0; i < kGroups; ++i) for_queries[i].apply(queries[i], false, lane);
#pragma unroll
    for (int i = 0; i < kGroups; ++i)
      if (warp + i * kWarps < columns) queries[i].store(reinterpret_cast<T*>(&shared.queries[warp + i * kWarps]), lane);
    if (warp < stored) {
      keep(p, at, key, false, shared, warp, appended, lane);
      keep(p, at, value, true, shared, warp, appended, lane);
    } else if (warp < V::kTokens) {
      // An earlier sequence's rows may be there.
      for (u32 i = lane; i < 2 * Tile<V>::kHeadSteps; i += kWarp)
        shared.beyond[0][warp].chunks[i] = shared.beyond[1][warp].chunks[i] = Vector{};
    }
  }

  // Puts a token's key or value into shared memory, and perhaps into the cache's row `appended`.
  DEVICE static void keep(const Params& p, const Cursor<V>& at, const Lanes& vector, bool is_value, Shared& shared,
                          int token, i64 appended, int lane) {
    const auto store = [&](void* to) {
      store_row<V>(static_cast<u8*>(to), vector, p.scales, is_value, at.kv_head, lane);
    };
    store(&shared.beyond[is_value][token]);
    if (at.first_column == 0 && at.chunk + 1 == at.chunks) store(cache_row(p.problem, is_value, appended));
  }

  // Two outputs behind their gates, if there are any. `at` counts from the query tile's first output.
  DEVICE static u32 gated([[maybe_unused]] const Shared& shared, [[maybe_unused]] int at, u32 pair) {
    if constexpr (Head::kGated) {
      const T* gates = shared.gates;
      pair = pack_pair<T>(low_of<T>(pair) * to_float(gates[at]), high_of<T>(pair) * to_float(gates[at | 1]));
    }
    return pair;
  }

  // Writes the output if this is the query tile's only chunk, and a partial result otherwise.
  template <class Link>
  DEVICE static void write(const Params& p, const Cursor<V>& at, const State& state, const Shared& shared, int warp,
                           int lane) {
    // Before NVRTC 12.4, `if constexpr` inside a generic lambda does not hide a member that is missing.
    [[maybe_unused]] const float* value_scales = nullptr;
    if constexpr (V::kFolded) value_scales = reinterpret_cast<const float*>(shared.scales[1]);
    // Calls visit(channel, sum) for the lane's sums of its i-th column.
    const auto each_sum = [&](int i, auto visit) {
#pragma unroll
      for (int j = 0; j < 2 * State::kWarpSteps; ++j) {
        const int channel = State::channel_at(j / 2, j % 2, warp, lane);
        float sum = state.sums[j / 2][i / 2][i % 2 + j % 2 * 2];
        if (kHead % (16 * kWarps) && channel >= kHead) continue;
        if constexpr (V::kFolded) sum *= value_scales[channel];
        visit(channel, sum);
      }
    };
    const int columns = columns_of(p.problem, at);
    if (at.chunks > 1) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        if (State::column_at(i, lane) >= columns) continue;
        Partial<V>* partial = p.merging.partial(p.schedule, at, at.chunk, State::column_at(i, lane));
        if (threadIdx.x < 4)
          partial->maximum = state.maximum[i / 2][i % 2], partial->total = state.totals[i / 2][i % 2];
        each_sum(i, [&](int channel, float sum) { reinterpret_cast<float*>(partial->values)[channel] = sum; });
      }
      return;
    }
    const Outputs outputs(p, at, lane);
    float normalizers[2 * kGroups];
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i)
      normalizers[i] = p.scoring.normalizer(state.maximum[i / 2][i % 2], state.totals[i / 2][i % 2], outputs.heads[i]);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int index = State::column_at(i, lane);
      each_sum(i, [&](int channel, float sum) {
        const T value = {u16(gated(shared, index * kHead + channel, from_float<T>(sum * normalizers[i]).bits))};
        if (index < columns) Link::send(outputs.rows[i] + channel, value);
      });
    }
  }

  template <class Link>
  DEVICE static void merge(const Params& p, const Cursor<V>& at, Shared& shared) {
    p.merging.arrive(p.problem, p.schedule, p.scoring, at, shared.is_last, [&](i64 offset, float low, float high) {
      const int in_tile = offset - Column<V>(p.problem, at, 0).offset(p.problem, at);
      Link::send(reinterpret_cast<u32*>(p.y + offset), gated(shared, in_tile, pack_pair<T>(low, high)));
    });
    // The next query tile's gates take the place of these.
    if (Head::kGated) sync_block();
  }
};

}  // namespace attention
