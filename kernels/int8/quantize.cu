// Turns x (rotation.cuh) and rounds it to int8, under a scale for each token. A block takes a token, and a thread the
// 16 channels of a vector of bytes at a time. Rows of x are aligned to 16 bytes and padded with zeros to a multiple of
// that.
//
// Parameters: ELEMENT; KEPT, how many vectors a thread keeps in registers, while it works out any others again in each
// pass; NORM, whether an RMS norm comes first. That needs K to be a multiple of 8, and shared memory for a row behind
// `Shared`.
#include "common/pack.cuh"
#include "int8/rotation.cuh"
#include "norm/row.cuh"
#include "ptx/warp_max.cuh"

using T = ELEMENT;

struct Params {
  const Vector* x;
  i64 x_stride;   // in vectors
  Vector* codes;  // [tokens, units, 128 bytes]
  float* scales;  // negative if the token has a dominant channel
  Dominant* dominants;
  int k;
  const Vector* gain;
  float inverse_width, epsilon;
};

constexpr int kUnitThreads = kUnitInputs / 16, kKept = KEPT;

// Entries of warps that the block lacks are zero.
struct Shared {
  Squares of_norm;
  Pack<float, kMostSlices> squares;
  Pack<u32, kMostSlices> largest;  // the bits of magnitudes, with kDominated
};

// The sign bit says that a thread has found the dominant channel.
constexpr u32 kDominated = 0x80000000;

// What becomes one vector of bytes.
struct Values {
  float at[16];

  DEVICE static u32 channel_of(u32 vector, int i) { return vector / 4 * 64 + i / 4 * 16 + vector % 4 * 4 + i % 4; }

  DEVICE void load(const Vector* row, int k, int vector) {
    using Quad = Pack<u32, 2>;
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const u32 channel = channel_of(vector, i);
      const Quad quad = channel < k ? reinterpret_cast<const Quad*>(row)[channel / 4] : Quad{};
#pragma unroll
      for (int j = 0; j < 2; ++j) at[i + 2 * j] = low_of<T>(quad.at[j]), at[i + 2 * j + 1] = high_of<T>(quad.at[j]);
    }
  }

  // Takes out the channel whose square is above `limit`, if it is here.
  DEVICE void remove_dominant(float limit, int vector, Dominant& found) {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (at[i] * at[i] > limit) found = {at[i], int(channel_of(vector, i))}, at[i] = 0;
  }

  DEVICE void rotate() {
    const float sign = is_negated(threadIdx.x % 4, 0) ? -1.f : 1.f;
#pragma unroll
    for (int i = 0; i < 16; ++i) at[i] *= is_negated(0, i % 4) ? -sign : sign;
    butterflies<1>(at);
#pragma unroll
    for (int distance = 1; distance < kUnitThreads; distance *= 2) {
      const float own = threadIdx.x & distance ? -1.f : 1.f;
#pragma unroll
      for (float& value : at) value = fmaf(value, own, shuffle_xor(value, distance));
    }
  }
};

DEVICE void quantize(const Params& p, const Vector* row, int token) {
  const int vectors = ceil_div(p.k, kUnitInputs) * kUnitThreads;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if (threadIdx.x >= blockDim.x / kWarp && threadIdx.x < kMostSlices)
    shared.squares.at[threadIdx.x] = 0, shared.largest.at[threadIdx.x] = 0;
  Values kept[kKept];
  // Calls `visit` for each of the thread's vectors. `redo` brings one that is not kept to the state of those that are.
  const auto each = [&](auto redo, auto visit) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) visit(kept[i], i * blockDim.x + threadIdx.x);
#pragma unroll 1
    for (int first = kKept * blockDim.x; first < vectors; first += blockDim.x) {
      Values values;
      values.load(row, p.k, first + threadIdx.x);
      redo(values, first + threadIdx.x);
      visit(values, first + threadIdx.x);
    }
  };
  const auto nothing = [](Values&, int) {};
#pragma unroll
  for (int i = 0; i < kKept; ++i) kept[i].load(row, p.k, i * blockDim.x + threadIdx.x);

  float sum = 0, own_most = 0;
  each(nothing, [&](const Values& values, int) {
#pragma unroll
    for (const float value : values.at) sum = fmaf(value, value, sum), own_most = fmaxf(own_most, fabsf(value));
  });
  sum = warp_sum(sum);
  if (lane == 0) shared.squares.at[warp] = sum;
  sync_block();
  sum = 0;
#pragma unroll
  for (const float of_warp : shared.squares.at) sum += of_warp;
  // Smaller squares are not exact, and two of them could pass.
  const float limit = sum < 1e-30f ? 1.f : sum / 2;

  Dominant found = {0, -1};
  const auto turn = [&](Values& values, int vector) {
    if (own_most * own_most > limit) values.remove_dominant(limit, vector, found);
    values.rotate();
  };
  float largest = 0;
  each(nothing, [&](Values& values, int vector) {
    turn(values, vector);
    // `fmaxf` passes over NaN, but that has reached every value of its unit.
    float own = 0;
#pragma unroll
    for (const float value : values.at) own = fmaxf(own, fabsf(value));
    largest = larger_magnitude(larger_magnitude(largest, own), values.at[0]);
  });
  const u32 of_own_warp = warp_largest(bits_of(largest)) | warp_largest(found.channel < 0 ? 0 : kDominated);
  if (lane == 0) shared.largest.at[warp] = of_own_warp;
  sync_block();
  const u32 of_warp = shared.largest.at[lane % kMostSlices], dominated = warp_largest(of_warp & kDominated);
  largest = float_of(warp_largest(of_warp & ~kDominated));

  const float inverse = inverse_for(largest);
  each(turn, [&](const Values& values, int vector) {
    if (vector < vectors) p.codes[i64(token) * vectors + vector] = to_bytes(values.at, inverse);
  });
  if (threadIdx.x == 0) p.scales[token] = float_of(bits_of(scale_for(largest)) | dominated);
  if (dominated ? found.channel >= 0 : threadIdx.x == 0) p.dominants[token] = found;
}

NIBBLE_SHARED_BYTES(sizeof(Shared));

NIBBLE_KERNEL(kMostRowThreads, kKept > 1 ? 3 : 4) {
  const Vector* x = p.x + blockIdx.x * p.x_stride;
  if constexpr (NORM) {
    Vector* row = reinterpret_cast<Vector*>(shared_memory() + sizeof(Shared));
    normalize_row(
        p.k, p.inverse_width, p.epsilon, [&](int at) { return Chunk::of<T>(x[at / kChunk]); },
        [&](int at) { return Chunk::of<T>(p.gain[at / kChunk]); },
        [&](int at, const Chunk&, const Chunk& normalized) { row[at / kChunk] = normalized.packed<T>(); });
    sync_block();
    x = row;
  } else {
    await_previous();
    release_next();
  }
  quantize(p, x, blockIdx.x);
}
