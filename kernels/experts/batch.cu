// One projection of the experts that up to 32 tokens chose, at memory speed. Each expert's weights are read once.
//
// Parameters: those of roster.cuh and projection.cuh; DOWN; DEPTH and STAGE_UNITS for the warps' rings; SHARES_SM,
// whether the next launch's block can join this one on its multiprocessor.
//
// A block has a range of jobs (roster.cuh), which its warps take in turn, each behind its own ring of weights. An
// output is summed from zero in ascending steps, so its bits are those of gemv.cu with one slice.
//
// The rows of x that the jobs need lie in shared memory. Usually all fit, and the warps never meet again. If not, the
// block makes several passes, each of as many turns as fit. A turn that does not fit alone sees its rows through a
// window that moves along K. The rings run on through all this.
//
// The down projection knows the routing before its wait, since the up projection lets it start only after its own.
#include "experts/projection.cuh"
#include "experts/roster.cuh"
#include "linear/multiply.cuh"
#include "ptx/predicated.cuh"

struct Params {
  Router router;
  Projection projection;
  Pairs pairs;
  const T* x;  // a row for each token; with DOWN, for each pair. Rows are aligned to 16 bytes
  Outputs* y;  // [pairs of a token and an expert, pairs of packed rows]
  i64 x_stride;
  i64 inverse_tiles;  // 2^48 / tiles, rounded up
  int tokens;
  int x_room;  // in vectors; at least a stage and a vector for each token
};

constexpr bool kDown = DOWN;
using Rings = WeightRings<kWarps, DEPTH, STAGE_UNITS, true>;

struct Job {
  int group, tile;

  DEVICE Job(const Params& p, u32 index)
      : group(index * u64(p.inverse_tiles) >> 48), tile(index - group * p.projection.tiles) {}
};

// A number that all lanes have read from shared memory. This tells the compiler that it is the same in each.
DEVICE int uniform(int value) { return shuffle(value, 0); }

// One warp's way through the weights of every kWarps-th job.
class Walk {
 public:
  DEVICE Walk(const Params& p, const Roster& roster) : p_(p), roster_(roster) {}

  DEVICE void start(int job) {
    job_ = job;
    start_job();
  }

  DEVICE bool done() const { return left_ <= 0; }
  DEVICE int stage_bytes() const { return smaller(Rings::kStageBytes, left_); }

  template <class Visit>
  DEVICE void each_part(Visit visit) const {
    visit(0, from_, stage_bytes());
  }

  DEVICE void advance() {
    from_ += Rings::kStageBytes, left_ -= Rings::kStageBytes;
    if (left_ > 0) return;
    job_ += kWarps;
    start_job();
  }

 private:
  DEVICE void start_job() {
    if (job_ >= uniform(roster_.jobs.end)) return;
    const Job job(p_, job_);
    from_ = p_.projection.unit_at(uniform(roster_.experts[job.group]), job.tile, 0);
    left_ = p_.projection.units * kUnitBytes;
  }

  const Params& p_;
  const Roster& roster_;
  int job_ = 0, left_ = 0;
  const u8* from_ = nullptr;
};
using Ring = WeightRing<Rings, Walk>;

// The rows of the narrowest code that holds this many.
DEVICE int width_for(int rows) { return kTokens == 8 || rows <= 8 ? 8 : rows <= 16 ? 16 : 32; }

// Jobs whose rows of x are in shared memory together.
struct Pass {
  Range groups, jobs;
  int first_row, width = 0;
  int window;  // the units of each row that are there at once

  // The one that begins with the first of the jobs that are left. A turn has kWarps jobs.
  DEVICE Pass(const Params& p, const Roster& roster, Range left) {
    constexpr int kStageChunks = Rings::kStageUnits * kUnitChunks;
    const int tiles = p.projection.tiles, first = Job(p, left.begin).group;
    const int turn_end = smaller(left.begin + kWarps, left.end);
    groups = {first, first}, first_row = roster.first_rows[roster.experts[first]], window = p.projection.units;
    // The first turn's groups need room for a stage. Later ones join only if they fit whole, and take the same code.
    int rows = 0;
#pragma unroll 1
    for (; groups.end * tiles < left.end; ++groups.end) {
      const int more = roster.rows_of(roster.experts[groups.end]).size();
      const bool in_first_turn = groups.end * tiles < turn_end;
      if ((rows + more) * (in_first_turn ? kStageChunks + 1 : stride()) > p.x_room) break;
      if (!in_first_turn && width_for(more) != width) break;
      rows += more, width = larger(width, width_for(more));
    }
    jobs = {left.begin, smaller(groups.end * tiles, left.end)};
    if (rows * stride() > p.x_room) {
      window = (u32(p.x_room) / rows - 1) / kStageChunks * Rings::kStageUnits;
      jobs.end = smaller(jobs.end, turn_end);
    } else if (turn_end < jobs.end && jobs.end < left.end) {
      jobs.end -= u32(jobs.size()) % kWarps;  // so that no warp stands idle
    }
  }

  // In vectors. It is odd, which keeps a matrix's rows off shared banks.
  DEVICE int stride() const { return window * kUnitChunks + 1; }

  // The whole block requests the window that begins with this unit. Inputs beyond K are zeros.
  DEVICE void request_x(const Params& p, const Roster& roster, Vector* x, int unit) const {
    const int stored = p.projection.k / 8 - unit * kUnitChunks;
    int row = first_row;
#pragma unroll 1
    for (int group = groups.begin; group < groups.end; ++group) {
#pragma unroll 1
      for (u32 tokens = roster.takers[roster.experts[group]]; tokens; tokens &= tokens - 1, ++row, x += stride()) {
        const int source = kDown ? row : count_ones(~tokens & (tokens - 1));
        const T* from = p.x + source * p.x_stride + unit * kUnitInputs;
#pragma unroll 1
        for (int c = threadIdx.x; c < window * kUnitChunks; c += kThreads)
          copy_async(x + c, from + (c < stored ? c * 8 : 0), c < stored);
      }
    }
    commit_copies();
  }
};

// Shared memory starts with this, and x follows.
struct alignas(16) Fixed {
  Rings rings;
  Roster roster;
  Pass passes[kWarps];  // each warp's copy of the current one, which would otherwise crowd its registers
};
static_assert(sizeof(Fixed) <= sizeof(Rings::stages) + 1536 + 8 * kExperts, "the host counts on this size");

// As `multiply_stage` of multiply.cuh, for kEights times 8 rows.
template <int kCount, int kEights>
DEVICE void multiply_wide_stage(float (&sums)[kEights][4], Ring& ring, const Vector* (&x)[kEights]) {
  LaneWeights stage[kCount];
  ring.take(stage);
#pragma unroll
  for (int step = 0; step < kCount * kUnitSteps; step += 2) {
    u32 a[2][4], b[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) stage[step / kUnitSteps].expand(a[i], step % kUnitSteps + i);
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      load_matrices(b, x[eight] + 2 * step);
#pragma unroll
      for (int i = 0; i < 2; ++i) mma<T>(sums[eight], a[i], b[2 * i], b[2 * i + 1]);
    }
  }
#pragma unroll
  for (const Vector*& row : x) row += kCount * kUnitChunks;
}

// Adds the product of the ring's next units with a group's rows, which start at `x`. The last row fills up the width.
template <int kEights>
DEVICE void multiply_rows(float (&sums)[kEights][4], Ring& ring, int units, const Vector* x, int stride, int rows,
                          int lane) {
  const Vector* own[kEights];
#pragma unroll
  for (int eight = 0; eight < kEights; ++eight)
    own[eight] = x + smaller(8 * eight + lane % 8, rows - 1) * stride + lane / 8;
  if constexpr (kEights == 1) {
    multiply(sums[0], ring, units, own[0]);
  } else {
#pragma unroll 1
    for (; units >= Rings::kStageUnits; units -= Rings::kStageUnits)
      multiply_wide_stage<Rings::kStageUnits>(sums, ring, own);
    if (Rings::kStageUnits > 1 && units > 0) multiply_wide_stage<1>(sums, ring, own);
  }
}

// A lane finishes one pair of packed rows, for two in eight of the group's rows.
template <int kEights>
DEVICE void write(const Params& p, const float (&sums)[kEights][4], Constants constants, Range rows, int pair,
                  int lane) {
  const u32 stride = p.projection.tiles * kTilePairs;
#pragma unroll
  for (int eight = 0; eight < kEights; ++eight) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = rows.begin + 8 * eight + lane % 4 * 2 + i;
      const Outputs outputs = p.projection.finish({sums[eight][i], sums[eight][i + 2]}, constants);
      store_if(row < rows.end, p.y + (row * stride + pair), outputs);
    }
  }
}

// Does a pass whose first window has been requested, and moves the warp's `job` past it. The sums are the fragment c of
// ptx/mma.cuh for each 8 rows.
template <int kEights = 1>
DEVICE void run(const Params& p, const Roster& roster, const Pass& pass, Ring& ring, Vector* x, int& job, int lane) {
  if constexpr (8 * kEights < kTokens) {
    if (uniform(pass.width) > 8 * kEights) return run<2 * kEights>(p, roster, pass, ring, x, job, lane);
  }
  const Projection& projection = p.projection;
#pragma unroll 1
  for (int turn = uniform(pass.jobs.begin); turn < uniform(pass.jobs.end); turn += kWarps) {
    const bool has_job = job < uniform(pass.jobs.end);
    const auto expert = [&] { return roster.experts[Job(p, job).group]; };
    const auto pair = [&] { return Job(p, job).tile * kTilePairs + lane / 4; };
    const Constants constants = has_job ? projection.constants(expert(), pair()) : Constants{};
    float sums[kEights][4] = {};
#pragma unroll 1
    for (int unit = 0; unit < projection.units; unit += uniform(pass.window)) {
      if (unit > 0) sync_block(), pass.request_x(p, roster, x, unit);
      if (turn == uniform(pass.jobs.begin)) {
        await_copies<0>();
        sync_block();
        // Not sooner, or the next launch's weights would hold up this one's first.
        release_next();
      }
      if (!has_job) continue;
      const Range rows = roster.rows_of(expert());
      multiply_rows(sums, ring, smaller(uniform(pass.window), projection.units - unit),
                    x + (rows.begin - pass.first_row) * pass.stride(), pass.stride(), rows.size(), lane);
    }
    if (!has_job) continue;
    write(p, sums, constants, roster.rows_of(expert()), pair(), lane);
    job += kWarps;
  }
}

NIBBLE_KERNEL(kThreads, SHARES_SM ? 2 : 1) {
  const Projection& projection = p.projection;
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  Fixed& fixed = *reinterpret_cast<Fixed*>(pinned_shared_memory());
  Roster& roster = fixed.roster;
  Vector* x = reinterpret_cast<Vector*>(&fixed + 1);

  // 1. All that needs no routing.
  roster.clear();
  Ring ring(fixed.rings, Walk(p, roster), warp, lane);
  preload(p);
  sync_block();

  // 2. The routing and the first weights.
  if (!kDown) await_previous();
  roster.fill<!kDown>(p.router, p.pairs, p.tokens, projection.tiles, warp, lane);
  const Range jobs = {uniform(roster.jobs.begin), uniform(roster.jobs.end)};
  if (jobs.size() <= 0) return await_previous();
  int job = jobs.begin + warp;
  ring.walk().start(job);
  // x would wait behind a whole ring, so the up projection asks for the rest of it after x.
  constexpr int kFirstSlots = kDown ? Rings::kDepth : 1;
  ring.fill({0, kFirstSlots});

  // 3. The products.
  Pass& pass = fixed.passes[warp];
  const auto begin_pass = [&](int first_job) {
    const Pass next(p, roster, {first_job, roster.jobs.end});
    if (lane == 0) pass = next;
    sync_warp();
  };
  begin_pass(jobs.begin);
  if (kDown) await_previous();
  pass.request_x(p, roster, x, 0);
  ring.fill({kFirstSlots, Rings::kDepth});
#pragma unroll 1
  while (true) {
    run(p, roster, pass, ring, x, job, lane);
    const int end = uniform(pass.jobs.end);
    if (end == uniform(roster.jobs.end)) break;
    sync_block();
    begin_pass(end);
    pass.request_x(p, roster, x, 0);
  }
}
