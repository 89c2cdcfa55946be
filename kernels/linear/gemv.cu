// The split-K tensor-core GEMV: y = x W for up to 16 tokens, at memory speed.
//
// Parameters: those of layout.cuh, epilogue.cuh and weight_ring.cuh; TOKENS, the most tokens; NORM.
//
// A block takes a run of tiles and each warp takes one of the finest slices of K. Weights fill the 16-wide side of the
// mma and tokens the 8-wide side. A slice is summed from zero in ascending steps, and slices are added in ascending
// order. The ring is filled before the wait for the previous launch, since weights do not depend on it.
//
// A warp holds `window` units of its slice of x in shared memory. If that is the whole slice, sums are written out
// every `batch` tiles. If not, there is no norm, and a block has at most `batch` tiles.
// Rows of x are aligned to 16 bytes and padded with zeros to a multiple of that.
#include "linear/epilogue.cuh"
#include "linear/weight_ring.cuh"
#include "norm/rms.cuh"
#include "ptx/mma.cuh"

struct Params {
  const T* x;
  i64 x_stride;
  const u8* weights;
  const T* gain;
  Output out;
  Upcoming upcoming;
  int k, tiles, window, batch;
  float inverse_k, epsilon;
};

constexpr int kThreads = kMostSlices * kWarp;
constexpr int kTokens = TOKENS, kTokenGroups = (kTokens + 7) / 8;
constexpr bool kNorm = NORM;
constexpr int kUnitChunks = kUnitInputs / kChunk;
constexpr int kNormChunks = 4;  // of one lane, which limits a fused norm to K = 8192

// Shared memory starts with this. Then come x, a row for each token, and the sums, [tile][slice][token][8].
struct Fixed {
  u8 rings[kMostSlices][WeightRing::kBytes];
  Barrier barriers[kMostSlices][8];
  Squares squares[16];
};
static_assert(kDepth <= 8 && sizeof(Fixed) == kMostSlices * WeightRing::kBytes + 1024, "the host counts on this size");

// One warp's window of x.
struct Window {
  Vector* rows;
  int stride;  // in chunks; odd, so that the rows of a matrix fall into different banks
  int tokens, lane;

  // Loads `chunks` chunks of each token, from input `first` on.
  DEVICE void load(const Params& p, int first, int chunks) const {
    if constexpr (NIBBLE_ARCH >= 90) {
      for (int c = lane; c < chunks; c += kWarp) {
        const int input = first + c * kChunk;
#pragma unroll
        for (int token = 0; token < kTokens; ++token)
          if (token < tokens)
            copy_async(rows + token * stride + c, p.x + token * p.x_stride + (input < p.k ? input : 0), input < p.k);
      }
      commit_copies();
      await_copies<0>();
    } else {  // a wait for asynchronous copies would drain the ring too
      constexpr int kAtOnce = kTokens == 1 ? 4 : kTokens <= 4 ? 2 : 1;
      for (int c = lane; c < chunks; c += kAtOnce * kWarp) {
        Vector held[kAtOnce][kTokens] = {};
#pragma unroll
        for (int i = 0; i < kAtOnce * kTokens; ++i) {
          const int chunk = c + i / kTokens * kWarp, token = i % kTokens, input = first + chunk * kChunk;
          if (chunk < chunks && token < tokens && input < p.k)
            held[i / kTokens][token] = *reinterpret_cast<const Vector*>(p.x + token * p.x_stride + input);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce * kTokens; ++i) {
          const int chunk = c + i / kTokens * kWarp, token = i % kTokens;
          if (chunk < chunks && token < tokens) rows[token * stride + chunk] = held[i / kTokens][token];
        }
      }
    }
  }

  // Each lane works on the chunks that it loaded. The last token stands in for absent ones, to keep the code straight.
  DEVICE void normalize(const Params& p, int chunks, const Vector (&gains)[kNormChunks], Squares* squares,
                        int warp) const {
    float values[kTokens] = {};
    for (int c = lane; c < chunks; c += kWarp) {
#pragma unroll
      for (int token = 0; token < kTokens; ++token)
        values[token] = Chunk::of<T>(rows[smaller(token, tokens - 1) * stride + c]).add_squares(values[token]);
    }
#pragma unroll
    for (int token = 0; token < kTokens; ++token) values[token] = warp_sum(values[token]);
#pragma unroll
    for (int token = 0; token < kTokens; ++token)
      if (lane == 0) squares[token].of_slice[warp] = values[token];
    sync_block();
#pragma unroll
    for (int token = 0; token < kTokens; ++token) values[token] = squares[token].factor(p.inverse_k, p.epsilon);
#pragma unroll
    for (int i = 0; i < kNormChunks; ++i) {
      const int c = lane + i * kWarp;
      if (c >= chunks) break;
      const Chunk gain = Chunk::of<T>(gains[i]);
      Vector held[kTokens];
#pragma unroll
      for (int token = 0; token < kTokens; ++token) held[token] = rows[smaller(token, tokens - 1) * stride + c];
#pragma unroll
      for (int token = 0; token < kTokens; ++token)
        if (token < tokens)
          rows[token * stride + c] = Chunk::of<T>(held[token]).normalized(values[token], gain).template packed<T>();
    }
  }

  // Adds the product of one unit of weights with unit `unit` of the window.
  DEVICE void multiply(float (&sums)[kTokenGroups][4], const LaneWeights& weights, int unit) const {
    u32 b[kUnitSteps / 2][kTokenGroups][4];
#pragma unroll
    for (int group = 0; group < kTokenGroups; ++group) {
      const Vector* row = rows + smaller(group * 8 + lane % 8, tokens - 1) * stride + unit * kUnitChunks + lane / 8;
#pragma unroll
      for (int i = 0; i < kUnitSteps / 2; ++i) load_matrices(b[i][group], row + 4 * i);
    }
#pragma unroll
    for (int step = 0; step < kUnitSteps; ++step) {
      u32 a[4];
      weights.expand(a, step);
#pragma unroll
      for (int group = 0; group < kTokenGroups; ++group)
        mma<T>(sums[group], a, b[step / 2][group][step % 2 * 2], b[step / 2][group][step % 2 * 2 + 1]);
    }
  }
};

// Calls `visit(in_shared_memory, even_row, odd_row)` for each of a lane's sums that belongs to a token.
template <class Visit>
DEVICE void each_sum(Float2* parked, float (&sums)[kTokenGroups][4], int tokens, int lane, Visit visit) {
#pragma unroll
  for (int i = 0; i < smaller(kTokens, 2 * kTokenGroups); ++i) {
    const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (token < tokens) visit(parked[token * 8 + lane / 4], sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]);
  }
}

// One pair of outputs of a batch of tiles.
struct Item {
  int tile, token, g;

  DEVICE explicit Item(int index) : tile(index / (8 * kTokens)), token(index / 8 % kTokens), g(index % 8) {}
  DEVICE int pair(Range batch) const { return (batch.begin + tile) * 8 + g; }
  DEVICE bool exists(const Output& out, Range batch) const {
    return tile < batch.size() && out.holds(token, pair(batch));
  }
};

// Adds the slices of a batch of tiles and writes the outputs. `first` holds the addends of this thread's first item.
DEVICE void write_batch(const Output& out, const Float2* parked, Range batch, Addends first) {
  sync_block();
  for (int index = threadIdx.x; index < batch.size() * 8 * kTokens; index += kThreads) {
    const Item item(index);
    if (!item.exists(out, batch)) continue;
    const Addends addends = index < kThreads ? first : out.addends(item.token, item.pair(batch));
    Float2 total = {0, 0};
#pragma unroll
    for (int slice = 0; slice < kMostSlices; ++slice) {
      const Float2 part = parked[((item.tile * kMostSlices + slice) * out.tokens + item.token) * 8 + item.g];
      total = {total.x + part.x, total.y + part.y};
    }
    out.store(item.token, item.pair(batch), out.finish(total, addends));
  }
}

NIBBLE_KERNEL(kThreads, 2) {
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  const int tokens = kTokens == 1 ? 1 : p.out.tokens, units = ceil_div(p.k, kUnitInputs);
  const Range tiles = share(p.tiles, gridDim.x, blockIdx.x), slice = finest_slice(units, warp);
  Fixed& fixed = *reinterpret_cast<Fixed*>(shared_memory());
  Vector* x_rows = reinterpret_cast<Vector*>(&fixed + 1);
  const Window x = {x_rows + warp * p.window * kUnitChunks, kMostSlices * p.window * kUnitChunks + 1, tokens, lane};
  Float2* parked = reinterpret_cast<Float2*>(x_rows + tokens * x.stride);

  WeightRing ring(fixed.rings[warp], fixed.barriers[warp], p.weights, units, Walk(tiles, slice, p.window), lane);
  release_next();
  Vector gains[kNormChunks] = {};
  if constexpr (kNorm) {
#pragma unroll
    for (int i = 0; i < kNormChunks; ++i) {
      const int input = slice.begin * kUnitInputs + (lane + i * kWarp) * kChunk;
      if (input < smaller(slice.end * kUnitInputs, p.k)) gains[i] = *reinterpret_cast<const Vector*>(p.gain + input);
    }
  }
  await_previous();

  const auto first_addends = [&](Range batch) {
    const Item item(threadIdx.x);
    return item.exists(p.out, batch) ? p.out.addends(item.token, item.pair(batch)) : Addends{};
  };
  Range batch = {tiles.begin, smaller(tiles.begin + p.batch, tiles.end)};
  Addends addends = first_addends(batch);
  if (tiles.size()) {
    const int chunks = smaller(p.window, slice.size()) * kUnitChunks;
    x.load(p, slice.begin * kUnitInputs, chunks);
    if constexpr (kNorm) x.normalize(p, chunks, gains, fixed.squares, warp);
    sync_warp();
  }

  bool looked_ahead = !kPrefetch;
  const auto look_ahead = [&] {
    if (looked_ahead || !ring.all_requested()) return;
    p.upcoming.prefetch(warp, lane);
    looked_ahead = true;
  };
  look_ahead();

  while (batch.size()) {
    int begin = slice.begin;
    do {
      const int count = smaller(p.window, slice.end - begin);
      if (begin != slice.begin) {
        sync_warp();
        x.load(p, begin * kUnitInputs, count * kUnitChunks);
        sync_warp();
      }
      for (int tile = 0; tile < batch.size(); ++tile) {
        Float2* mine = parked + (tile * kMostSlices + warp) * tokens * 8;
        float sums[kTokenGroups][4] = {};
        if (begin != slice.begin)
          each_sum(mine, sums, tokens, lane, [](Float2& at, float& even, float& odd) { even = at.x, odd = at.y; });
#pragma unroll 1
        for (int unit = 0; unit < count; unit += kStageUnits) {
          LaneWeights stage[kStageUnits];
          ring.take(stage, count - unit);
#pragma unroll
          for (int u = 0; u < kStageUnits; ++u)
            if (u == 0 || unit + u < count) x.multiply(sums, stage[u], unit + u);
          look_ahead();
        }
        each_sum(mine, sums, tokens, lane, [](Float2& at, float& even, float& odd) { at = {even, odd}; });
      }
      begin += p.window;
    } while (begin < slice.end);

    write_batch(p.out, parked, batch, addends);
    batch = {batch.end, smaller(batch.end + p.batch, tiles.end)};
    if (batch.size()) {
      addends = first_addends(batch);
      sync_block();
    }
  }
}
