// The split-K tensor-core GEMV: y = x W for up to 8 tokens, at memory speed.
//
// Parameters: those of layout.cuh, epilogue.cuh and weight_ring.cuh; TOKENS, the most tokens; NORM; LATE_FILL; RELAY;
// SIDE (side.cuh).
//
// A block takes a run of tiles and each warp takes one of the finest slices of K. Weights fill the 16-wide side of the
// mma and tokens the 8-wide side. A slice is summed from zero in ascending steps, and slices are added in ascending
// order. The rings are filled before the wait for the previous launch, since weights do not depend on it.
//
// With RELAY, a run of 3, 5, ... tiles keeps both teams busy to the end: the first team leaves its first tile halfway,
// and the second goes on from those sums in a last turn. That needs sm_90, one batch, and slices of two units or more.
//
// x lies whole in shared memory. Its rows are aligned to 16 bytes and padded with zeros to a multiple of that.
#include "linear/epilogue.cuh"
#include "linear/side.cuh"
#include "linear/weight_ring.cuh"
#include "norm/rms.cuh"
#include "ptx/mma.cuh"

DEVICE bool relays(Range tiles) { return RELAY && tiles.size() % 2 && tiles.size() > 1; }

// One warp's way through the weights: its slice of every other tile.
class Walk {
 public:
  DEVICE Walk(const Matrix& matrix, Range slice, int team)
      : matrix_(matrix), slice_bytes_(slice.size() * kUnitBytes), half_bytes_(slice.size() / 2 * kUnitBytes) {
    const Range tiles = matrix.run();
    const u8* first = matrix.tile(tiles.begin) + u32(slice.begin * kUnitBytes);
    from_ = next_ = first + team * matrix.tile_bytes;
    turns_ = (tiles.size() + relays(tiles) + 1 - team) / kTeams;
    left_ = turns_ == 0 ? 0 : relays(tiles) && team == 0 ? half_bytes_ : slice_bytes_;
    taken_over_ = relays(tiles) && team == 1 ? first + half_bytes_ : nullptr;
  }

  DEVICE bool done() const { return left_ <= 0; }
  DEVICE int stage_bytes() const { return smaller(kStageBytes, left_); }

  template <class Visit>
  DEVICE void each_part(Visit visit) const {
    visit(0, from_, stage_bytes());
  }

  DEVICE void advance() {
    from_ += kStageBytes, left_ -= kStageBytes;
    if (left_ > 0 || --turns_ == 0) return;
    from_ = next_ += kTeams * matrix_.tile_bytes, left_ = slice_bytes_;
    if (RELAY && turns_ == 1 && taken_over_) from_ = taken_over_, left_ -= half_bytes_;
  }

 private:
  const Matrix& matrix_;
  int slice_bytes_, half_bytes_, turns_, left_;
  const u8 *from_, *next_, *taken_over_;
};

// One warp's slice of its tile of the side. It stands in for a `WeightRing`.
struct SideWeights {
  const Side& side;
  int tile, units;
  Range slice;
  int lane;

  DEVICE void fill(Range slots) const {
    if (slots.begin == 0 && tile < side.tiles) side.prefetch(tile, units, slice, lane);
  }
  DEVICE bool all_requested() const { return true; }
};

struct Params {
  const T* x;
  i64 x_stride;
  Output out;
  Matrix matrix;
  const T* gain;
  // Without overlap, a warp that has requested the last of its own weights asks for the start of the next launch's in
  // L2.
  Matrix upcoming;
  int upcoming_bytes;
  // With LATE_FILL, the last slot of each ring is filled this long after the block's start, if the previous launch
  // lasts. Memory then has work while that launch drains, and its first loads do not queue behind a whole ring.
  u32 late_nanoseconds;
  int batch;   // tiles whose sums are held at once, an even number
  int widest;  // units in the longest slice
  int k;
  float inverse_k, epsilon;
#if SIDE
  Output side_out;
  Side side;
#endif
};

constexpr int kThreads = kWarps * kWarp, kTokens = TOKENS, kTeamTokens = (kTokens + kTeams - 1) / kTeams;
constexpr bool kNorm = NORM;
constexpr int kUnitChunks = kUnitInputs / kChunk;
constexpr int kNormChunks = 4;  // of one lane, which limits a fused norm to K = 8192

// Shared memory starts with this. Then come x, a row for each token, and the sums, [tile][slice][token][8].
struct Fixed {
  Rings rings;
  Barrier relays[kMostSlices];  // the first team has left its sums
  Barrier started, unused[7];   // `started`: the previous launch has ended
  Squares squares[8];
};
static_assert(sizeof(Fixed) == sizeof(Rings::stages) + 896, "the host counts on this size");

// One slice of x. The two warps that share it take the tokens in turn when they fill it.
struct Inputs {
  Vector* rows;
  int stride;  // in chunks; odd, so that the rows of a matrix fall into different banks
  int tokens, team, lane;

  DEVICE int token_at(int i) const { return team + i * kTeams; }

  DEVICE void request(const Params& p, Range units) const {
#pragma unroll 1
    for (int c = lane; c < units.size() * kUnitChunks; c += kWarp) {
      const int input = units.begin * kUnitInputs + c * kChunk;
      const T* from = p.x + (input < p.k ? input : 0);
#pragma unroll
      for (int i = 0; i < kTeamTokens; ++i)
        if (token_at(i) < tokens)
          copy_async(rows + token_at(i) * stride + c, from + token_at(i) * p.x_stride, input < p.k);
    }
    commit_copies();
  }

  // Each lane works on the chunks that it requested. The block meets once inside.
  DEVICE void normalize(const Params& p, int chunks, const Vector (&gains)[kNormChunks], Squares* squares,
                        int slice) const {
    float values[kTeamTokens] = {};
    if (team < tokens) {
#pragma unroll 1
      for (int c = lane; c < chunks; c += kWarp) {
#pragma unroll
        for (int i = 0; i < kTeamTokens; ++i) values[i] = chunk_of(i, c).add_squares(values[i]);
      }
#pragma unroll
      for (float& value : values) value = warp_sum(value);
#pragma unroll
      for (int i = 0; i < kTeamTokens; ++i)
        if (lane == 0) squares[token_at(i)].of_slice[slice] = values[i];
    }
    sync_block();
    if (team >= tokens) return;
#pragma unroll
    for (int i = 0; i < kTeamTokens; ++i) values[i] = squares[token_at(i)].factor(p.inverse_k, p.epsilon);
#pragma unroll
    for (int j = 0; j < kNormChunks; ++j) {
      const int c = lane + j * kWarp;
      if (c >= chunks) break;
#pragma unroll
      for (int i = 0; i < kTeamTokens; ++i) {
        const Vector normalized = chunk_of(i, c).normalized(values[i], Chunk::of<T>(gains[j])).packed<T>();
        if (token_at(i) < tokens) rows[token_at(i) * stride + c] = normalized;
      }
    }
  }

  // Where this lane points for the matrices of the slice's first unit.
  DEVICE const Vector* fragments() const { return rows + smaller(lane % 8, tokens - 1) * stride + lane / 8; }

 private:
  // The team's first token stands in for absent ones, to keep the code straight.
  DEVICE Chunk chunk_of(int i, int c) const {
    return Chunk::of<T>(rows[(token_at(i) < tokens ? token_at(i) : team) * stride + c]);
  }
};

// Adds the product of the ring's next stage, of kCount units, with x.
template <int kCount>
DEVICE void multiply_stage(float (&sums)[4], WeightRing<Walk>& ring, const Vector* fragments) {
  LaneWeights stage[kCount];
  ring.take(stage);
#pragma unroll
  for (int step = 0; step < kCount * kUnitSteps; step += 2) {
    u32 a[2][4], b[4];
    load_matrices(b, fragments + 2 * step);
#pragma unroll
    for (int i = 0; i < 2; ++i) stage[step / kUnitSteps].expand(a[i], step % kUnitSteps + i);
#pragma unroll
    for (int i = 0; i < 2; ++i) mma<T>(sums, a[i], b[2 * i], b[2 * i + 1]);
  }
}

// Adds the product of the warp's next `units` units with x.
DEVICE void multiply(float (&sums)[4], WeightRing<Walk>& ring, int units, const Vector* fragments) {
#pragma unroll 1
  for (; units >= kStageUnits; units -= kStageUnits, fragments += kStageUnits * kUnitChunks)
    multiply_stage<kStageUnits>(sums, ring, fragments);
  if (kStageUnits > 1 && units > 0) multiply_stage<1>(sums, ring, fragments);
}

DEVICE void multiply(float (&sums)[4], const SideWeights& from, int units, const Vector* fragments) {
#pragma unroll 1
  for (int unit = 0; unit < units; ++unit, fragments += kUnitChunks) {
    const SideUnit weights = from.side.load(from.tile, from.units, from.slice.begin + unit, from.lane);
#pragma unroll
    for (int step = 0; step < kUnitSteps; step += 2) {
      u32 b[4];
      load_matrices(b, fragments + 2 * step);
#pragma unroll
      for (int i = 0; i < 2; ++i) mma<T>(sums, weights.steps[step + i].word, b[2 * i], b[2 * i + 1]);
    }
  }
}

// Where a lane's sums of one slice of one tile wait, among [token][8].
struct Parking {
  Float2* first;
  int tokens;  // from the lane's first on

  DEVICE Parking(Float2* sums, const Inputs& x)
      : first(sums + x.lane % 4 * 16 + x.lane / 4), tokens(x.tokens - x.lane % 4 * 2) {}

  DEVICE void store(int offset, const float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < smaller(kTokens, 2); ++i)
      if (i < tokens) first[offset + 8 * i] = {sums[i], sums[i + 2]};
  }
  DEVICE void load(float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < smaller(kTokens, 2); ++i)
      if (i < tokens) sums[i] = first[8 * i].x, sums[i + 2] = first[8 * i].y;
  }
};

// The pair of outputs of a batch of tiles that falls to this thread.
struct Item {
  int tile = threadIdx.x / (8 * kTokens), token = threadIdx.x / 8 % kTokens, g = threadIdx.x % 8;

  DEVICE int pair(Range batch) const { return (batch.begin + tile) * 8 + g; }
  DEVICE bool exists(const Output& out, Range batch) const {
    return tile < batch.size() && out.holds(token, pair(batch));
  }
  DEVICE Addends addends(const Output& out, Range batch) const {
    return exists(out, batch) ? out.addends(token, pair(batch)) : Addends{};
  }

  // Adds the slices and writes the outputs.
  DEVICE void write(const Output& out, Range batch, const Float2* parked, int tokens, Addends addends) const {
    if (!exists(out, batch)) return;
    Float2 total = {0, 0};
#pragma unroll
    for (int slice = 0; slice < kMostSlices; ++slice) {
      const Float2 part = parked[((tile * kMostSlices + slice) * tokens + token) * 8 + g];
      total = {total.x + part.x, total.y + part.y};
    }
    out.store(token, pair(batch), out.finish(total, addends));
  }
};

// A block's whole work. `open(rings, slice, warp, lane)` gives a warp its weights.
template <class Open>
DEVICE void multiply_run(const Params& p, const Output& out, Range tiles, Open open) {
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  const int team = warp / kMostSlices, slice_index = warp % kMostSlices;
  const int tokens = kTokens == 1 ? 1 : p.out.tokens;
  const Range slice = finest_slice(ceil_div(p.k, kUnitInputs), slice_index);
  Fixed& fixed = *reinterpret_cast<Fixed*>(pinned_shared_memory());
  Vector* x_rows = reinterpret_cast<Vector*>(&fixed + 1);
  const Inputs x = {x_rows + slice_index * p.widest * kUnitChunks, kMostSlices * p.widest * kUnitChunks + 1, tokens,
                    team, lane};
  Float2* parked = reinterpret_cast<Float2*>(x_rows + tokens * x.stride);

  // Before sm_90 nothing overlaps, and x goes first so that the wait for it does not take in the weights.
  constexpr bool kOverlaps = NIBBLE_ARCH >= 90;
  constexpr int kEarlySlots = kDepth - LATE_FILL;
  if (!kOverlaps && tiles.size()) x.request(p, slice);
  [[maybe_unused]] const u32 entered = LATE_FILL ? nanoseconds() : 0;
  auto ring = open(fixed.rings, slice, warp, lane);
  ring.fill({0, kEarlySlots});  // before all else: memory stands idle until then
  release_next();
  if (kTokens == 1) preload(p);
  Vector gains[kNormChunks] = {};
#pragma unroll
  for (int i = 0; i < kNormChunks; ++i) {
    const int input = slice.begin * kUnitInputs + (lane + i * kWarp) * kChunk;
    if (kNorm && team < tokens && input < smaller(slice.end * kUnitInputs, p.k))
      gains[i] = *reinterpret_cast<const Vector*>(p.gain + input);
  }
#if NIBBLE_ARCH >= 90
  if (RELAY && threadIdx.x < kMostSlices) barrier_init(fixed.relays + threadIdx.x, kWarp);
  if constexpr (LATE_FILL) {
    if (threadIdx.x == 0) barrier_init(&fixed.started, 1);
    sync_block();
    // The first warp does not sleep, as it has to wake the others.
    if (warp) sleep_unless(&fixed.started, entered + p.late_nanoseconds);
    ring.fill({kEarlySlots, kDepth});
  }
  await_previous();
  if (LATE_FILL && threadIdx.x == 0) barrier_arrive(&fixed.started);
  if (tiles.size()) x.request(p, slice);
#else
  await_previous();
#endif
  if (!tiles.size()) return;

  Range batch = {tiles.begin, smaller(tiles.begin + p.batch, tiles.end)};
  Addends addends = Item().addends(out, batch);
  await_copies<!kOverlaps && kPrefetch && kSame<decltype(ring), WeightRing<Walk>> ? kDepth : 0>();
  if constexpr (kNorm) x.normalize(p, slice.size() * kUnitChunks, gains, fixed.squares, slice_index);

  bool looked_ahead = kOverlaps || !kPrefetch;
  const auto look_ahead = [&] {
    if (looked_ahead || !ring.all_requested()) return;
    p.upcoming.prefetch(p.upcoming_bytes, warp, lane);
    looked_ahead = true;
  };
  look_ahead();

  const Parking parking(parked + slice_index * tokens * 8, x);
  while (batch.size()) {
    sync_block();
#pragma unroll 1
    for (int turn = team; turn < batch.size() + relays(tiles); turn += kTeams) {
      float sums[4] = {};
      int tile = turn, units = slice.size();
      const Vector* fragments = x.fragments();
#if RELAY
      if (turn == 0 && relays(tiles)) units /= 2;
      if (turn == batch.size()) {
        barrier_await(fixed.relays + slice_index, 0);
        parking.load(sums);
        tile = 0, fragments += units / 2 * kUnitChunks, units -= units / 2;
      }
#endif
      multiply(sums, ring, units, fragments);
      parking.store(tile * kMostSlices * tokens * 8, sums);
#if RELAY
      if (turn == 0) barrier_arrive(fixed.relays + slice_index);
#endif
      look_ahead();
    }
    sync_block();
    Item().write(out, batch, parked, tokens, addends);
    if (RELAY) break;
    batch = {batch.end, smaller(batch.end + p.batch, tiles.end)};
    addends = Item().addends(out, batch);
  }
}

NIBBLE_KERNEL(kThreads, NIBBLE_ARCH >= 90 ? 2 : 1) {
#if SIDE
  if (int(blockIdx.x) >= p.side.first_block) {
    return multiply_run(p, p.side_out, p.side.run(), [&](Rings&, Range slice, int warp, int lane) {
      return SideWeights{p.side, p.side.run().begin + warp / kMostSlices, ceil_div(p.k, kUnitInputs), slice, lane};
    });
  }
#endif
  multiply_run(p, p.out, p.matrix.run(), [&](Rings& rings, Range slice, int warp, int lane) {
    return WeightRing<Walk>(rings, Walk(p.matrix, slice, warp / kMostSlices), warp, lane);
  });
}
