// The routing of a few tokens, which every block works out for itself, and the block's part of the work.
//
// Parameters: those of choice.cuh; TOKENS, the most tokens, which is 8 or 32.
//
// A token and one of its experts are a pair. Sorted by expert and then by token, the pairs are the rows of both
// projections' outputs. A group is all rows of an expert that has any, and a job is one tile of a group:
//
//   job = group * tiles + tile
//
// Blocks take ranges of jobs that cost about the same.
#pragma once

#include "common/slices.cuh"
#include "experts/choice.cuh"
#include "ptx/counting.cuh"

constexpr int kTokens = TOKENS, kWarps = 16, kThreads = kWarps * kWarp;
// Experts are listed in runs of 32. There is room for a shared one, and for the end of the last.
constexpr int kRuns = LANE_SCORES + 1, kExperts = kRuns * kWarp;

// By pair: [tokens, slots], each token's in the order of their experts.
struct Pairs {
  const int* experts;  // from route.cu; null if there are no more tokens than warps, and each warp chooses for one
  int* rows;           // for combine.cu
  float* shares;       // likewise, unless route.cu has stored them
};

// Sums over groups, in one word so that they are added together. There are at most 1,024 rows, and as many groups.
struct Totals {
  u32 bits;

  // Those of one expert. Up to 8 rows a job takes the time of reading its weights, which counts as 8. More rows add
  // work for the tensor cores and shared memory.
  DEVICE static Totals of(u32 rows) {
    const u32 extra_cost = rows <= 8 ? 0 : rows <= 16 ? 1 : 3;
    return {(kTokens > 8 ? extra_cost << 23 : 0) | u32(rows > 0) << 12 | rows};
  }
  DEVICE int rows() const { return bits % (1 << 12); }
  DEVICE int groups() const { return (bits >> 12) % (1 << 11); }
  DEVICE u32 cost() const { return 8 * groups() + (kTokens > 8 ? bits >> 23 : 0); }  // of one job of each group
};

// Lives in shared memory.
struct Roster {
  u32 takers[kExperts];      // by expert, a bit for each token
  u16 first_rows[kExperts];  // by expert
  u16 experts[kExperts];     // by group
  Range jobs;                // of this block

  DEVICE Range rows_of(int expert) const { return {first_rows[expert], first_rows[expert + 1]}; }

  // The block must meet between this and `fill`.
  DEVICE void clear() {
    for (int expert = threadIdx.x; expert < kExperts; expert += kThreads) takers[expert] = 0;
    if (threadIdx.x == 0) jobs = {0, 0};
  }

  // With kPublishes, the last block also stores what combine.cu needs.
  template <bool kPublishes>
  DEVICE void fill(const Router& router, const Pairs& pairs, int tokens, int tiles, int warp, int lane) {
    const int slots = router.slots();
    const bool publishes = kPublishes && blockIdx.x == gridDim.x - 1;
    int own_pair = -1, own_expert = 0;
    if (kTokens > kWarps && pairs.experts) {
#pragma unroll 1
      for (u32 pair = threadIdx.x; pair < tokens * slots; pair += kThreads)
        enter(load_coherent(pairs.experts + pair), pair / slots);
    } else if (warp < tokens) {
      const Choice choice(router, warp, lane);
      if (lane < slots) enter(choice.expert, warp);
      if (publishes) {
        const int pair = warp * slots + choice.place();
        const float share = choice.share();
        if (lane < slots) own_pair = pair, own_expert = choice.expert, pairs.shares[pair] = share;
      }
    }
    sync_block();
#pragma unroll 1
    for (int run = warp; run < kRuns; run += kWarps) list(run, tiles, lane);
    sync_block();
    if (own_pair >= 0) pairs.rows[own_pair] = row_of(own_expert, warp);
    if (kTokens > kWarps && publishes && pairs.experts) {
#pragma unroll 1
      for (u32 pair = threadIdx.x; pair < tokens * slots; pair += kThreads)
        pairs.rows[pair] = row_of(pairs.experts[pair], pair / slots);
    }
  }

 private:
  DEVICE void enter(int expert, u32 token) { atomic_add(takers + expert, 1u << token); }

  DEVICE int row_of(int expert, int token) const {
    return first_rows[expert] + count_ones(takers[expert] & ((1u << token) - 1));
  }

  // A lane takes one expert of the run.
  DEVICE void list(int run, int tiles, int lane) {
    const auto totals_in = [&](int run) { return Totals::of(count_ones(takers[run * kWarp + lane])); };
    u32 all = 0, earlier = 0;
#pragma unroll
    for (int other = 0; other < kRuns; ++other) {
      if (other == run) earlier = all;
      all += totals_in(other).bits;
    }
    const Totals own = totals_in(run);
    u32 running = own.bits;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const u32 other = shuffle(running, larger(lane - distance, 0));
      if (lane >= distance) running += other;
    }
    const Totals before = {warp_total(earlier) + running - own.bits};
    first_rows[run * kWarp + lane] = before.rows();
    if (own.rows()) experts[before.groups()] = run * kWarp + lane;

    // The jobs' costs lie end to end on a line, and this block gets the jobs that begin in [from, to).
    const u32 line = Totals{warp_total(all)}.cost() * tiles, length = line / gridDim.x, longer = line % gridDim.x;
    const u32 from = blockIdx.x * length + smaller(blockIdx.x, longer), to = from + length + (blockIdx.x < longer);
    const u32 cost = own.cost(), start = before.cost() * tiles;
    const auto job_at = [&](u32 at) { return before.groups() * tiles + ceil_div(at - start, kTokens > 8 ? cost : 8); };
    if (from - start < cost * tiles) jobs.begin = job_at(from);
    if (from < to && to - 1 - start < cost * tiles) jobs.end = job_at(to);
  }
};
