// Hopper's flash attention for many tokens, on `wgmma`. It follows prepare.cu.
//
// Parameters: those of variant.cuh for the cache and the softmax, with a head size of 64, 128 or 256; those of
// prefill_ring.cuh. With CHUNK_TILES it gives the bits of the decode kernel; with 0 it treats all keys as one chunk.
// Given those for the head too, it takes a rectangular step's queries as the node receives them, and prepares them
// itself (prefill_queries.cuh).
//
// Blocks are persistent. One warpgroup feeds tiles of keys and values through two rings. Two others hold 64 queries
// each, and take turns on the tensor cores: while one multiplies, the other works out its softmax. The queries are in
// registers, unless the head is so wide that its sums need those.
#include "attention/prefill_ring.cuh"
#include "ptx/predicated.cuh"
#include "ptx/wgmma_shared.cuh"
#ifdef ROTARY
#include "attention/prefill_queries.cuh"
#endif

// Without chunks the weights' total is taken before they are rounded, so a mean of fp16's largest values can come out
// just above them.
DEVICE float in_range(float mean) {
  constexpr float kLargest = 65504;
  return kSame<T, f16> && !kChunked && fabsf(mean) < 2 * kLargest ? fminf(fmaxf(mean, -kLargest), kLargest) : mean;
}

struct Params {
  TensorMap keys, values;  // see prefill_ring.cuh
  Problem<Variant> problem;
  Scoring<Variant> scoring;
  const T* queries;  // both [batch, tokens, heads, head size]
  T* y;
  const QueryRun* runs;  // of a ragged step
  Float2* reports;       // [batch, tokens, heads], with REPORTS
  int most_runs;
  int paired_runs;  // see `find_task`
  i64 query_stride;
#ifdef ROTARY
  HeadConstants<T> constants;
#endif
};

constexpr int kQueries = 16 * kWarps, kConsumers = kWarps * kWarp, kThreads = kConsumers + kWarpgroup;
constexpr int kHeadSteps = kHead / 16, kKeySteps = kKeys / 16;
[[maybe_unused]] constexpr int kZeroedBarrier = 1, kTurnBarriers = 2,
                               kQueryBarriers = 4;  // the last two for each warpgroup
constexpr bool kWide = kHead > 128;
constexpr int kPartSums = smaller(kHead, 128) / 2;  // of one instruction

struct Shared {
  Tiles tiles;
#if HEAD > 128
  Vector queries[2][kPanels][64][8];
#endif
#if CHUNK_TILES
  Vector ones[64];                           // a B operand of 8 columns
  Float4 merged[kHead / 8 + 1][kConsumers];  // each thread's sums of the earlier chunks; last its maxima and totals
#endif
  Ring ring;
};

// The block's task in this round, if any. Long runs come first, and rounds alternate in direction to even the load.
//
// That has all KV heads in use at once, and those of the longest runs would not fit L2. So the first `paired_runs`,
// whose tasks fill an even number of rounds, are dealt one KV head after another. A block takes the i-th longest of
// them and then the i-th shortest, which together have as many keys as any other such pair.
DEVICE bool find_task(Task& task, const Params& p, int round) {
  const int per_run = Task::per_run(p.problem);
  const int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  if (index >= per_run * p.most_runs) return false;
  u32 within_run = u32(index) % per_run, run = u32(index) / per_run;
  if (!kIsPaged<Variant> && run < p.paired_runs) {
    const u32 pair = round / 2 * gridDim.x + blockIdx.x, group = p.problem.group, half = p.paired_runs / 2;
    within_run = pair / group / half * group + pair % group;
    run = round % 2 ? p.paired_runs - 1 - pair / group % half : pair / group % half;
  }
  if (!task.find(p.problem, p.runs, within_run, run, p.most_runs, kQueries)) return false;
  task.tiles.end = larger(task.tiles.end, task.tiles.begin + 1);
  return true;
}

DEVICE void feed(const Params& p, Shared& shared) {
  Feeder feeder = {shared.tiles, shared.ring};
  Task task;
  for (int round = 0; find_task(task, p, round); ++round) feeder.feed(p.problem, task, p.keys, p.values);
  feeder.drain();
}

// One thread's part of a task: queries g and g + 8 of its warp.
struct Consumer {
  Shared& shared;
  int group, lane;
  Slot<kStages> key_slot, value_slot;
  u32 queries[kWide ? 1 : kHeadSteps][4], weights[kKeySteps][4];
  float scores[kKeys / 2], sums[kHead / 2];
  float maximum[2], factors[2];
  // At 0 and 2, as in a fragment. With chunks the tensor cores add up the rounded weights. Otherwise each lane adds its
  // own before they are rounded.
  float totals[4];

  DEVICE void await_turn() const { named_sync(kTurnBarriers + group, 2 * kWarpgroup); }
  DEVICE void pass_turn() const { named_arrive(kTurnBarriers + 1 - group, 2 * kWarpgroup); }

  DEVICE void release(Side side, Slot<kStages>& slot) const {
    shared.ring.release(side, slot.index, lane);
    slot.advance();
  }

  DEVICE void await_tile(Side side, const Slot<kStages>& slot) const {
    barrier_await(&shared.ring.full[side][slot.index], slot.parity);
    if constexpr (kChunked) fence_async();
  }

  DEVICE void await_keys() const { await_tile(kKeySide, key_slot); }

  // Rows past the sequence's end may hold NaN, which a zero weight would not hide. `rows` of the tile are real.
  // With chunks the feeders have put zeros there.
  DEVICE void await_values([[maybe_unused]] int rows) const {
    await_tile(kValueSide, value_slot);
#if !CHUNK_TILES
    if (rows >= kKeys) return;
    for (int i = larger(rows, 0) * 8 + threadIdx.x; i < kKeys * 8; i += 2 * kWarpgroup)
      for (auto& panel : shared.tiles[kValueSide][value_slot.index]) reinterpret_cast<Vector*>(panel)[i] = Vector{};
    fence_async();
    named_sync(kZeroedBarrier, 2 * kWarpgroup);
#endif
  }

  DEVICE void start_scores() {
    const u64 keys = swizzled_matrix(shared.tiles[kKeySide][key_slot.index]);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kHeadSteps; ++step) {
      const u64 offset = (step / 4 * kPanelBytes + step % 4 * 32) / 16;
#if HEAD > 128
      static_assert(sizeof(shared.queries[0][0]) == kPanelBytes);
      wgmma_shared<T, false, false>(scores, swizzled_matrix(shared.queries[group]) + offset, keys + offset, step > 0);
#else
      wgmma<T>(scores, queries[step], keys + offset, step > 0);
#endif
    }
    wgmma_commit();
  }

  DEVICE void start_sums() {
    const u64 values = swizzled_matrix(shared.tiles[kValueSide][value_slot.index], kPanelBytes);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
#pragma unroll
      for (int first = 0; first < kHead / 2; first += kPartSums)
        wgmma<T, true>(reinterpret_cast<float (&)[kPartSums]>(sums[first]), weights[step],
                       values + (first / 32 * kPanelBytes + step * 16 * 128) / 16, true);
#if CHUNK_TILES
      wgmma<T>(totals, weights[step], swizzled_matrix(shared.ones), true);
#endif
    }
    wgmma_commit();
  }

  // Turns finished scores into weights, still in fp32. `whole` says that every query sees every key of the tile.
  DEVICE void softmax(const Scoring<Variant>& scoring, const Range (&seen)[2], const T* const (&bias_rows)[2],
                      int first_key, bool whole) {
    pin(scores);
    release(kKeySide, key_slot);
#pragma unroll
    for (float& score : scores) score = scoring.capped(score);
    const int first = first_key + key_in_row(lane % 4 * 2);
    if constexpr (Variant::kBiased) {
      // From a score to that of the next key.
      constexpr int kNext = kChunked ? 4 : 1;
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const int q = i / 2 % 2, key = first + key_in_row(i / 4 * 8 + i % 2);
        if (i / kNext % 2 == 0) scoring.bias.add(scores[i], scores[i + kNext], bias_rows[q], key, seen[q]);
      }
    }
    if (!whole) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const int at = key_in_row(i / 4 * 8 + i % 2);
        if (at < seen[i / 2 % 2].begin - first || at >= seen[i / 2 % 2].end - first) scores[i] = masked();
      }
    }
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      float best[2] = {scores[2 * q], scores[2 * q + 1]};
#pragma unroll
      for (int i = 2; i < kKeys / 4; ++i) best[i % 2] = fmaxf(best[i % 2], scores[i / 2 * 4 + 2 * q + i % 2]);
      best[0] = fmaxf(best[0], best[1]);
      best[0] = fmaxf(best[0], shuffle_xor(best[0], 1));
      factors[q] = scoring.raise(maximum[q], fmaxf(best[0], shuffle_xor(best[0], 2)));
      if constexpr (!kChunked) totals[2 * q] *= factors[q];
    }
    scoring.is_huge(maximum[0]) || scoring.is_huge(maximum[1]) ? exponentiate<true>(scoring)
                                                               : exponentiate<false>(scoring);
    pin(scores);
  }

  template <bool kMayBeHuge>
  DEVICE void exponentiate(const Scoring<Variant>& scoring) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = scoring.weight<kMayBeHuge>(scores[i], maximum[i / 2 % 2]);
      if constexpr (!kChunked) totals[i & 2] += scores[i];
    }
  }

  // Needs the previous tile's sums finished.
  DEVICE void pack_and_rescale() {
    pin_sums();
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights[i / 4][i % 4] = pack_pair<T>(scores[2 * i], scores[2 * i + 1]);
    // Deep in a sequence a maximum seldom rises, and the card's power is the limit.
    if (factors[0] != 1 || factors[1] != 1) {
#pragma unroll
      for (int i = 0; i < kHead / 2; ++i) sums[i] *= factors[i / 2 % 2];
    }
    if constexpr (kChunked) totals[0] *= factors[0], totals[2] *= factors[1];
#pragma unroll
    for (auto& fragment : weights) pin(fragment);
    pin_sums();
  }

  DEVICE void pin_sums() {
    pin(sums);
    if constexpr (kChunked) pin(totals);
  }

  DEVICE void clear_sums() {
#pragma unroll
    for (float& sum : sums) sum = 0;
#pragma unroll
    for (float& total : totals) total = 0;
  }

#if CHUNK_TILES
  // Merges the earlier chunks, if there are any, into the finished sums of one whose maxima are `own`.
  DEVICE void merge_earlier(float (&own)[2], bool any) {
    pin_sums();
    Float4 state = {{kNoMaximum, kNoMaximum, 0, 0}};
    if (any) state = shared.merged[kHead / 8][threadIdx.x];
    const Merge merges[2] = {{state.at[0], own[0]}, {state.at[1], own[1]}};
#pragma unroll
    for (int q = 0; q < 2; ++q) own[q] = state.at[q], totals[2 * q] = merges[q](state.at[2 + q], totals[2 * q]);
#pragma unroll
    for (int i = 0; i < kHead / 8; ++i) {
      Float4 earlier = {};
      if (any) earlier = shared.merged[i][threadIdx.x];
#pragma unroll
      for (int c = 0; c < 4; ++c) sums[4 * i + c] = merges[c / 2](earlier.at[c], sums[4 * i + c]);
    }
  }

  // Makes the sums those of the earlier chunks, and starts afresh.
  DEVICE void set_aside(const float (&own)[2]) {
    shared.merged[kHead / 8][threadIdx.x] = {{own[0], own[1], totals[0], totals[2]}};
#pragma unroll
    for (int i = 0; i < kHead / 8; ++i)
      shared.merged[i][threadIdx.x] = {{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]}};
    clear_sums();
  }
#endif

#if HEAD > 128
  // A warp copies its 16 rows, swizzled as a tensor map would.
  DEVICE void stage_queries(const Params& p, const Task& task, int warp) const {
    static_assert(kHead == 8 * kWarp);
    const int first_token = task.first_token + warp * 16, stride = p.problem.heads() * kHead;
    const T* from = p.queries + p.problem.token_row(task.sequence, task.span, first_token) * stride + task.head * kHead;
    named_sync(kQueryBarriers + group, kWarpgroup);
#pragma unroll 4
    for (int row = 0; row < 16; ++row) {
      const bool valid = first_token + row < p.problem.tokens_of(task.span);
      copy_async(&shared.queries[group][lane / 8][warp % 4 * 16 + row][(lane ^ row) % 8],
                 valid ? from + row * stride + lane * 8 : p.queries, valid);
    }
    commit_copies();
    await_copies<0>();
    fence_async();
    named_sync(kQueryBarriers + group, kWarpgroup);
  }
#endif

  // Of the lane's first channel of query q, in rows of this stride.
  DEVICE i64 offset(const Problem<Variant>& problem, const Task& task, int warp, int q, i64 stride) const {
    const int token = task.first_token + warp * 16 + lane / 4 + 8 * q;
    return problem.token_row(task.sequence, task.span, token) * stride + task.head * kHead + lane % 4 * 2;
  }

  // Needs the previous task's scores finished.
  DEVICE void load_queries(const Params& p, const Task& task, int warp) {
#if HEAD > 128
    stage_queries(p, task, warp);
#else
    const int left = p.problem.tokens_of(task.span) - (task.first_token + warp * 16 + lane / 4);
#pragma unroll
    for (int i = 0; i < 4 * kHeadSteps; ++i) {
      const u32* from = reinterpret_cast<const u32*>(p.queries + offset(p.problem, task, warp, i % 2, p.query_stride));
      queries[i / 4][i % 4] = load_if(i % 2 * 8 < left, from + i / 2 * 4);
    }
#endif
  }

  // Starts with the task's queries loaded. `meanwhile` runs once they are no longer needed.
  template <class Meanwhile>
  DEVICE void run(const Params& p, const Task task, int warp, Meanwhile meanwhile) {
    const Problem<Variant>& problem = p.problem;
    const int token = task.first_token + warp * 16 + lane / 4;
    const Range seen[2] = {visible(problem, task.span, token), visible(problem, task.span, token + 8)};
    const Range by_all = {visible(problem, task.span, task.first_token + warp * 16 + 15).begin,
                          visible(problem, task.span, task.first_token + warp * 16).end};
    const int last_token = problem.tokens_of(task.span) - 1;
    const T* const bias_rows[2] = {p.scoring.bias.row(task.sequence, task.head, smaller(token, last_token)),
                                   p.scoring.bias.row(task.sequence, task.head, smaller(token + 8, last_token))};
    const auto weigh = [&](int tile) {
      softmax(p.scoring, seen, bias_rows, tile * kKeys,
              by_all.begin <= tile * kKeys && (tile + 1) * kKeys <= by_all.end);
    };
#ifdef ROTARY
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const int own = smaller(token + 8 * q, last_token);
      prepare_query(queries, q, p.constants, problem.token_row(task.sequence, task.span, own), task.span.start + own,
                    lane % 4);
    }
#endif
    clear_sums();
    maximum[0] = maximum[1] = kNoMaximum;
#pragma unroll
    for (auto& fragment : queries)
      if (!kWide) pin(fragment);

    await_keys();
    await_turn();
    start_scores();
    pass_turn();
    wgmma_await<0>();
    weigh(task.tiles.begin);
    pack_and_rescale();
    if (task.tiles.size() > 1) await_keys();
#pragma unroll 1
    for (int tile = task.tiles.begin + 1; tile < task.tiles.end; ++tile) {
      await_values(kKeys);
      await_turn();
      start_scores();
      start_sums();
      pass_turn();
      wgmma_await<1>();
#if CHUNK_TILES
      float ended[2] = {maximum[0], maximum[1]};
      const bool starts_chunk = u32(tile) % kChunkTiles == 0;
      if (starts_chunk) maximum[0] = maximum[1] = kNoMaximum;
#endif
      weigh(tile);
      // This wait's loop also keeps the assembler from moving the next line above the softmax.
      if (tile + 1 < task.tiles.end) await_keys();
      wgmma_await<0>();
      release(kValueSide, value_slot);
#if CHUNK_TILES
      if (starts_chunk) merge_earlier(ended, tile - task.tiles.begin > kChunkTiles), set_aside(ended);
#endif
      pack_and_rescale();
    }
    await_values(task.span.length - (task.tiles.end - 1) * kKeys);
    start_sums();
    meanwhile();
    wgmma_await<0>();
    pin_sums();
    release(kValueSide, value_slot);
#if CHUNK_TILES
    merge_earlier(maximum, u32(task.tiles.end - 1) / kChunkTiles > u32(task.tiles.begin) / kChunkTiles);
#endif

#pragma unroll
    for (int q = 0; q < 2; ++q) {
      float total = totals[2 * q];
      if constexpr (!kChunked) total += shuffle_xor(total, 1), total += shuffle_xor(total, 2);
      if (token + 8 * q >= problem.tokens_of(task.span)) continue;
      const i64 at = offset(problem, task, warp, q, problem.heads() * kHead);
      if constexpr (Variant::kReports)
        if (lane % 4 == 0) p.reports[at / kHead] = {maximum[q], total};
      const float normalizer = p.scoring.normalizer(maximum[q], total, task.head);
#pragma unroll
      for (int i = 0; i < kHead / 8; ++i)
        reinterpret_cast<u32*>(p.y + at)[i * 4] =
            pack_pair<T>(in_range(sums[4 * i + 2 * q] * normalizer), in_range(sums[4 * i + 2 * q + 1] * normalizer));
    }
  }
};

NIBBLE_SHARED_BYTES(sizeof(Shared));

NIBBLE_KERNEL(kThreads, 1) {
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  shared.ring.open();
#if CHUNK_TILES
  if (threadIdx.x < 64) shared.ones[threadIdx.x] = {{kOnes<T>, kOnes<T>, kOnes<T>, kOnes<T>}}, fence_async();
#endif
  kCluster > 1 ? sync_cluster() : sync_block();
  release_next();
  await_previous();
  if (p.problem.fault->raised) return;

  if (warp >= kWarps) {
    shrink_registers<24>();
    if (kChunked || (warp == kWarps && elect_one())) feed(p, shared);
  } else {
    grow_registers<240>();
    Consumer consumer = {shared, warp / 4, int(threadIdx.x % kWarp)};
    if (consumer.group == 1) consumer.pass_turn();
    // A task's queries are on their way while the one before it ends.
    Task next;
    int round = 0;
    bool has_next;
    const auto look_ahead = [&] {
      has_next = find_task(next, p, round++);
      if (has_next) consumer.load_queries(p, next, warp);
    };
    for (look_ahead(); has_next;) consumer.run(p, next, warp, look_ahead);
    if (consumer.group == 0) consumer.await_turn();
  }
}
