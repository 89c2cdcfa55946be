// One projection of the experts that a single token chose, at memory speed. Every block works out the choice for
// itself.
//
// Parameters: those of choice.cuh and projection.cuh; DOWN; DEPTH, STAGE_UNITS and PREFETCH for the warps' rings;
// SHARES_SM, whether the next launch's block can join this one on its multiprocessor.
//
// A job is one tile of one slot's expert, and a block takes a range of jobs. K is cut into `slices`, each with a warp
// of its own, and these teams of warps take the jobs in turn. A slice is summed from zero in ascending steps, and
// slices are added in ascending order.
//
//          jobs go by       x              y                               the choice is known
//   up     slot, then tile  the token      a row for each slot             after the wait
//   down   tile, then slot  up's rows      their sum by shares (mix.cuh)   before it: up lets this launch start only
//   after
//                                                                          its own wait, so the rings fill while up
//                                                                          runs
#include "experts/choice.cuh"
#include "experts/mix.cuh"
#include "experts/projection.cuh"
#include "linear/multiply.cuh"

struct Params {
  Router router;
  Projection projection;
  const T* x;
  Outputs* y;
  const u32* residual;  // or null
  int block_jobs;       // with DOWN, a multiple of the slots
  int longer_ranges;    // this many blocks have one job more. None has more than kMostJobs
  int slice_bits;       // there are 2 to this power slices
  int early_bytes;      // of the shared expert, which each block of the up projection asks for in L2 before its wait
};

constexpr bool kDown = DOWN;
// In the end a thread finishes one pair of outputs of one job.
constexpr int kWarps = 16, kThreads = kWarps * kWarp, kMostJobs = kThreads / kTilePairs;
using Rings = WeightRings<kWarps, DEPTH, STAGE_UNITS, PREFETCH>;

struct Job {
  int slot, tile;
};

// Shared memory starts with this. Then come x, padded to whole units, and the sums, [job][slice][pair].
struct Fixed {
  Rings rings;
  Job jobs[kMostJobs];
  const u8* weights[kMostJobs];       // where each job's begin
  int experts[kWarp], places[kWarp];  // by slot
  float shares[kWarp];                // by place, which is in the order of the experts
};
static_assert(sizeof(Fixed) <= sizeof(Rings::stages) + 2048, "the host counts on this size");

// The jobs and the part of K that fall to a warp.
struct Turns {
  int team, teams, jobs;
  Range slice;
};

// One warp's way through the weights.
class Walk {
 public:
  DEVICE Walk(const Fixed& fixed, Turns turns) : fixed_(fixed), turns_(turns), job_(turns.team) {}

  // Its first call must follow the choice.
  DEVICE void start_job() {
    if (done()) return;
    from_ = fixed_.weights[job_] + u32(turns_.slice.begin * kUnitBytes);
    left_ = turns_.slice.size() * kUnitBytes;
  }

  DEVICE bool done() const { return job_ >= turns_.jobs || !turns_.slice.size(); }
  DEVICE int stage_bytes() const { return smaller(Rings::kStageBytes, left_); }

  template <class Visit>
  DEVICE void each_part(Visit visit) const {
    visit(0, from_, stage_bytes());
  }

  DEVICE void advance() {
    from_ += Rings::kStageBytes, left_ -= Rings::kStageBytes;
    if (left_ > 0) return;
    job_ += turns_.teams;
    start_job();
  }

 private:
  const Fixed& fixed_;
  Turns turns_;
  int job_, left_ = 0;
  const u8* from_ = nullptr;
};

// One warp does this for its block. Were all warps of the grid to read the scores, they would queue at one place in L2.
DEVICE void choose(const Params& p, Fixed& fixed, int jobs, int lane) {
  const Choice choice(p.router, 0, lane);
  fixed.experts[lane] = choice.expert;
#pragma unroll 1
  for (int first = 0; first < jobs; first += kWarp) {
    const Job job = fixed.jobs[first + lane];
    fixed.weights[first + lane] = p.projection.unit_at(shuffle(choice.expert, job.slot % kWarp), job.tile, 0);
  }
}

// The rest of the choice, which can wait until the weights have been requested.
DEVICE void weigh(const Router& router, Fixed& fixed, int lane) {
  const Choice choice(router, 0, lane);
  const int place = fixed.places[lane] = choice.place();
  const float share = choice.share();
  if (lane < router.slots()) fixed.shares[place] = share;
}

// All warps but the first, which chooses.
DEVICE void request_x(const Params& p, Vector* x, int rows, int warp, int lane) {
  const int chunks = p.projection.units * kUnitChunks, stored = p.projection.k / 8;
  // Each row has a warp, or a single row has them all.
  const int row_step = kDown ? kWarps - 1 : 1, chunk_step = kDown ? kWarp : kThreads - kWarp;
#pragma unroll 1
  for (int row = kDown ? warp - 1 : 0; warp > 0 && row < rows; row += row_step) {
#pragma unroll 1
    for (int c = kDown ? lane : threadIdx.x - kWarp; c < chunks; c += chunk_step)
      copy_async(x + row * chunks + c, p.x + (c < stored ? row * stored + c : 0) * 8, c < stored);
  }
  commit_copies();
}

// The shared expert's weights do not depend on the routing, so memory can work on them meanwhile.
DEVICE void prefetch_shared_expert(const Params& p) {
  const u8* from = p.projection.unit_at(p.router.experts, 0, 0) + i64(blockIdx.x) * p.early_bytes;
#pragma unroll 1
  for (int at = threadIdx.x * 128; at < p.early_bytes; at += kThreads * 128) prefetch_line(from + at);
}

// Adds up the outputs of each tile's jobs, by their shares. The rings are done with, and lend their memory.
DEVICE void mix(const Params& p, Fixed& fixed, bool has_job, Job own, u32 outputs, u32 residual) {
  u32* of_tile = reinterpret_cast<u32*>(fixed.rings.stages) + threadIdx.x - own.slot * kTilePairs;
  if (has_job) of_tile[fixed.places[own.slot] * kTilePairs] = outputs;
  sync_block();
  if (!has_job || own.slot > 0) return;
  PairMix<T> mixed;
#pragma unroll 4
  for (int place = 0; place < p.router.slots(); ++place) mixed.add(fixed.shares[place], of_tile[place * kTilePairs]);
  p.y[own.tile * kTilePairs + threadIdx.x % kTilePairs] = mixed.result(p.residual, residual);
}

NIBBLE_KERNEL(kThreads, SHARES_SM ? 2 : 1) {
  const Projection& projection = p.projection;
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  const int slots = p.router.slots(), x_rows = kDown ? slots : 1, slices = 1 << p.slice_bits;
  const int first_job = blockIdx.x * p.block_jobs + smaller<int>(blockIdx.x, p.longer_ranges);
  const int jobs = smaller(p.block_jobs + (blockIdx.x < p.longer_ranges), slots * projection.tiles - first_job);
  const int slice = warp & (slices - 1);
  const Range units =
      slices == kMostSlices ? finest_slice(projection.units, slice) : share(projection.units, slices, slice);
  const Turns turns = {warp >> p.slice_bits, kWarps >> p.slice_bits, jobs, units};
  Fixed& fixed = *reinterpret_cast<Fixed*>(pinned_shared_memory());
  Vector* x = reinterpret_cast<Vector*>(&fixed + 1);
  Float2* parts = reinterpret_cast<Float2*>(x + x_rows * projection.units * kUnitChunks);

  // 1. All that needs neither the choice nor x.
  const int own_job = threadIdx.x / kTilePairs, index = first_job + own_job;
  const Job own = kDown ? Job{index % slots, index / slots} : Job{index / projection.tiles, index % projection.tiles};
  const int own_pair = own.tile * kTilePairs + threadIdx.x % kTilePairs;
  const bool has_job = own_job < jobs;
  if (threadIdx.x % kTilePairs == 0) fixed.jobs[own_job] = own;
  WeightRing<Rings, Walk> ring(fixed.rings, Walk(fixed, turns), warp, lane);
  if (!kDown) prefetch_shared_expert(p);
  preload(p);
  sync_block();
  if (kDown) release_next();

  // 2. The choice, the first weights and x. Before sm_90 nothing overlaps, and x goes first so that the wait for it
  // does not take in the weights.
  constexpr bool kFillsEarly = kDown && NIBBLE_ARCH >= 90;
  if (!kFillsEarly || jobs <= 0) await_previous();
  if (jobs <= 0) {
    // The next launch is being placed by now, so half of the usual time is enough.
    if (SHARES_SM && kDown) hold_place(nanoseconds() - 2500);
    return;
  }
  if (!kFillsEarly) request_x(p, x, x_rows, warp, lane);
  if (warp == 0) choose(p, fixed, jobs, lane);
  sync_block();
  ring.walk().start_job();
  ring.fill({0, Rings::kDepth});
  const Constants constants = has_job ? projection.constants(fixed.experts[own.slot], own_pair) : Constants{};
  if (kDown && warp == 0) weigh(p.router, fixed, lane);
  if (kFillsEarly) await_previous(), request_x(p, x, x_rows, warp, lane);
  const u32 residual = kDown && has_job && own.slot == 0 && p.residual ? p.residual[own_pair] : 0;
  await_copies<decltype(ring)::kCopyGroups>();
  sync_block();

  // 3. The warps sum their slices.
#pragma unroll 1
  for (int job = turns.team; job < jobs; job += turns.teams) {
    // Three turns before the end, so that the next launch's weights arrive just behind ours.
    if (!kDown && warp == 0 && job + 3 * turns.teams >= jobs) release_next();
    const int first_unit = (kDown ? fixed.jobs[job].slot * projection.units : 0) + turns.slice.begin;
    float sums[4] = {};
    multiply(sums, ring, turns.slice.size(), x + first_unit * kUnitChunks + lane / 8);
    if (lane % 4 == 0) parts[((job << p.slice_bits) + slice) * kTilePairs + lane / 4] = {sums[0], sums[2]};
  }
  sync_block();

  // 4. Each thread finishes a pair of outputs.
  const Float2* own_parts = parts + (own_job << p.slice_bits) * kTilePairs + threadIdx.x % kTilePairs;
  Float2 total = {0, 0};
#pragma unroll
  for (int i = 0; i < kMostSlices; ++i) {
    const Float2 part = has_job && i < slices ? own_parts[i * kTilePairs] : Float2{0, 0};
    total = {total.x + part.x, total.y + part.y};
  }
  const u32 outputs = projection.finish(total, constants);
  if constexpr (kDown) return mix(p, fixed, has_job, own, outputs, residual);
  if (has_job) p.y[own.slot * projection.tiles * kTilePairs + own_pair] = outputs;
}
