// The split-K tensor-core GEMV: y = x W for up to 8 tokens, at memory speed.
//
// Parameters: those of layout.cuh, epilogue.cuh and weight_ring.cuh; TOKENS, the most tokens; NORM; WINDOWS;
// LATE_FILL.
//
// A block takes a run of tiles and each warp takes one of the finest slices of K. Weights fill the 16-wide side of the
// mma and tokens the 8-wide side. A slice is summed from zero in ascending steps, and slices are added in ascending
// order. The rings are filled before the wait for the previous launch, since weights do not depend on it.
//
// With WINDOWS, x does not fit into shared memory: it passes through two buffers, once for each batch of tiles, and
// there is no norm. Rows of x are aligned to 16 bytes and padded with zeros to a multiple of that.
#include "linear/epilogue.cuh"
#include "linear/weight_ring.cuh"
#include "norm/rms.cuh"
#include "ptx/mma.cuh"

struct Params {
  const T* x;
  i64 x_stride;
  const T* gain;
  Output out;
  Matrix matrix;
  // Without overlap, a warp that has requested the last of its own weights asks for the start of the next launch's in
  // L2.
  Matrix upcoming;
  int upcoming_bytes;
  // With LATE_FILL, the last slot of each ring is filled this long after the block's start, if the previous launch
  // lasts. Memory then has work while that launch drains, and its first loads do not queue behind a whole ring.
  u32 late_nanoseconds;
  Blocking blocking;
  int k;
  float inverse_k, epsilon;
};

constexpr int kThreads = kWarps * kWarp, kTokens = TOKENS, kTeamTokens = (kTokens + kTeams - 1) / kTeams;
constexpr bool kNorm = NORM, kWindows = WINDOWS;
constexpr int kUnitChunks = kUnitInputs / kChunk;
constexpr int kNormChunks = 4;  // of one lane, which limits a fused norm to K = 8192

// Shared memory starts with this. Then come x, a row for each token and buffer, and the sums, [tile][slice][token][8].
struct Fixed {
  Rings rings;
  Barrier pairs[kMostSlices];  // where the two warps of a slice meet between windows
  Barrier started, unused[7];  // `started`: the previous launch has ended
  Squares squares[8];
};
static_assert(sizeof(Fixed) == sizeof(Rings::stages) + 896, "the host counts on this size");

// One slice's window of x. The two warps that share it take the tokens in turn when they fill it.
struct Window {
  Vector* rows;
  int stride;  // in chunks; odd, so that the rows of a matrix fall into different banks
  int tokens, team, lane;

  DEVICE Window buffer(int index) const { return {rows + index * tokens * stride, stride, tokens, team, lane}; }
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

  // Where this lane points for the matrices of the window's first unit.
  DEVICE const Vector* fragments() const { return rows + smaller(lane % 8, tokens - 1) * stride + lane / 8; }

 private:
  // The team's first token stands in for absent ones, to keep the code straight.
  DEVICE Chunk chunk_of(int i, int c) const {
    return Chunk::of<T>(rows[(token_at(i) < tokens ? token_at(i) : team) * stride + c]);
  }
};

// Adds the product of the ring's next stage, of kCount units, with x.
template <int kCount>
DEVICE void multiply(float (&sums)[4], WeightRing& ring, const Vector* fragments) {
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

// Continues one slice of one tile by `units` units. Between windows its sums wait in `parked`, [token][8].
DEVICE void sum_tile(Float2* parked, bool fresh, int units, WeightRing& ring, const Window& x) {
  const int token = x.lane % 4 * 2;
  parked += token * 8 + x.lane / 4;
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < smaller(kTokens, 2); ++i)
    if (!fresh && token + i < x.tokens) sums[i] = parked[8 * i].x, sums[i + 2] = parked[8 * i].y;
  const Vector* fragments = x.fragments();
#pragma unroll 1
  for (; units >= kStageUnits; units -= kStageUnits, fragments += kStageUnits * kUnitChunks)
    multiply<kStageUnits>(sums, ring, fragments);
  if (kStageUnits > 1 && units > 0) multiply<1>(sums, ring, fragments);
#pragma unroll
  for (int i = 0; i < smaller(kTokens, 2); ++i)
    if (token + i < x.tokens) parked[8 * i] = {sums[i], sums[i + 2]};
}

// Waits for the other warp of the slice. If the whole block met here, its requests would come in bursts.
DEVICE void meet_partner(Barrier* barrier, int earlier_meetings) {
#if NIBBLE_ARCH >= 90
  barrier_arrive(barrier);
  barrier_await(barrier, earlier_meetings % 2);
#else
  sync_block();
#endif
}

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

NIBBLE_KERNEL(kThreads, NIBBLE_ARCH >= 90 ? 2 : 1) {
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  const int team = warp / kMostSlices, slice_index = warp % kMostSlices;
  const int tokens = kTokens == 1 ? 1 : p.out.tokens, units = ceil_div(p.k, kUnitInputs), window = p.blocking.window;
  const Range tiles = p.matrix.run(), slice = finest_slice(units, slice_index);
  const auto window_at = [&](int first) {
    return Range{slice.begin + first, smaller(slice.begin + first + window, slice.end)};
  };
  Fixed& fixed = *reinterpret_cast<Fixed*>(shared_memory());
  Vector* x_rows = reinterpret_cast<Vector*>(&fixed + 1);
  const Window x = {x_rows + slice_index * window * kUnitChunks, kMostSlices * window * kUnitChunks + 1, tokens, team,
                    lane};
  Float2* parked = reinterpret_cast<Float2*>(x_rows + (kWindows ? 2 : 1) * tokens * x.stride);

  // Before sm_90 nothing overlaps, and x goes first so that the wait for it does not take in the weights.
  constexpr bool kOverlaps = NIBBLE_ARCH >= 90;
  constexpr int kEarlySlots = kDepth - LATE_FILL;
  if (!kOverlaps && tiles.size()) x.request(p, window_at(0));
  const u32 entered = LATE_FILL ? nanoseconds() : 0;
  WeightRing ring(fixed.rings, Walk(p.matrix, p.blocking, slice, team), warp, lane);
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
  if (kWindows && threadIdx.x < kMostSlices) barrier_init(fixed.pairs + threadIdx.x, kTeams * kWarp);
  if constexpr (LATE_FILL) {
    if (threadIdx.x == 0) barrier_init(&fixed.started, 1);
    sync_block();
    // The first warp does not sleep, as it has to wake the others.
    if (warp) sleep_unless(&fixed.started, entered + p.late_nanoseconds);
    ring.fill({kEarlySlots, kDepth});
  }
  await_previous();
  if (LATE_FILL && threadIdx.x == 0) barrier_arrive(&fixed.started);
  if (tiles.size()) x.request(p, window_at(0));
#else
  await_previous();
#endif
  if (!tiles.size()) return;

  Range batch = {tiles.begin, smaller(tiles.begin + p.blocking.batch, tiles.end)};
  Addends addends = Item().addends(p.out, batch);
  await_copies<!kOverlaps && kPrefetch ? kDepth : 0>();
  if constexpr (kNorm) x.normalize(p, slice.size() * kUnitChunks, gains, fixed.squares, slice_index);

  bool looked_ahead = kOverlaps || !kPrefetch;
  const auto look_ahead = [&] {
    if (looked_ahead || !ring.all_requested()) return;
    p.upcoming.prefetch(p.upcoming_bytes, warp, lane);
    looked_ahead = true;
  };
  look_ahead();

  const int longest = ceil_div(units, kMostSlices);
  for (int buffer = 0, meetings = 0; batch.size();) {
    int first = 0;
    do {
      if (first) {
        meet_partner(fixed.pairs + slice_index, meetings++);
      } else {
        sync_block();
      }
      const int next = first + window < longest ? first + window : 0;
      if (kWindows && (next || batch.end < tiles.end)) x.buffer(buffer ^ 1).request(p, window_at(next));
#pragma unroll 1
      for (int tile = team; tile < batch.size(); tile += kTeams) {
        Float2* mine = parked + (tile * kMostSlices + slice_index) * tokens * 8;
        sum_tile(mine, first == 0, window_at(first).size(), ring, x.buffer(buffer));
        look_ahead();
      }
      if constexpr (kWindows) await_copies<0>(), buffer ^= 1, first = next;
    } while (first);

    sync_block();
    Item().write(p.out, batch, parked, tokens, addends);
    batch = {batch.end, smaller(batch.end + p.blocking.batch, tiles.end)};
    addends = Item().addends(p.out, batch);
  }
}
