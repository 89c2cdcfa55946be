// Moves the rows of a cache that keeps only its newest tokens, so that attention can treat it as an ordinary one.
//
// Parameter: MOVE. `Shift` evicts in place ahead of one token. More tokens may need rows that will not be kept, so
// `Stage` copies the cache to a larger one, and `Unstage` copies back what is kept. The first two also give the step's
// spans, in rows of what they wrote, and its positions. After a fault no row moves.
//
// blockIdx.x is one head of one sequence, and blockIdx.z picks keys or values.
#include "attention/span.cuh"
#include "common/fault.cuh"

enum Move { Shift, Stage, Unstage };

struct Params {
  const Vector* from[2];
  Vector* to[2];
  const Span* absolute;  // in positions
  const Fault* fault;
  Span* spans;
  i64* positions;  // [batch, tokens], or null
  int kv_heads, tokens, row_vectors, from_rows, to_rows;
  int capacity, window;
  int alignment;  // a staged row's position and index are equal modulo this
};

constexpr Move kMove = MOVE;
constexpr int kThreads = 512;

// The position in row 0 once a sequence has this length. A full cache drops all but the window at once.
DEVICE int origin(const Params& p, int length) {
  const int dropped = p.capacity - p.window + 1;
  return length <= p.capacity ? 0 : ceil_div(length - p.capacity, dropped) * dropped;
}

DEVICE void describe(const Params& p, int sequence, Span span, int first_position) {
  if (blockIdx.x % p.kv_heads || blockIdx.y || blockIdx.z) return;
  if (threadIdx.x == 0) p.spans[sequence] = {span.start - first_position, span.length - first_position};
  if (!p.positions) return;
  for (int i = threadIdx.x; i < p.tokens; i += kThreads) p.positions[i64(sequence) * p.tokens + i] = span.start + i;
}

// A block owns two vectors of every row, so no other touches what it reads. It loads a batch of rows before it stores
// any, and later batches read only rows above those stored.
DEVICE void shift(const Params& p, Vector* cache, int distance, int rows) {
  constexpr int kAtOnce = 8, kLanes = kThreads / 2;
  const int vector = blockIdx.y * 2 + threadIdx.x % 2;
  const int own_rows = vector < p.row_vectors ? rows : 0;
  for (int first = 0; first < rows; first += kAtOnce * kLanes) {
    Vector held[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * kLanes + threadIdx.x / 2;
      if (row < own_rows) held[i] = cache[i64(row + distance) * p.row_vectors + vector];
    }
    sync_block();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * kLanes + threadIdx.x / 2;
      if (row < own_rows) cache[i64(row) * p.row_vectors + vector] = held[i];
    }
  }
}

// Writes `zeros` rows of zeros, then `rows` rows of `from`.
DEVICE void copy(const Params& p, Vector* to, const Vector* from, int zeros, int rows) {
  const i64 begin = i64(zeros) * p.row_vectors, end = begin + i64(rows) * p.row_vectors;
#pragma unroll 4
  for (i64 i = blockIdx.y * kThreads + threadIdx.x; i < end; i += gridDim.y * kThreads)
    to[i] = i < begin ? Vector{} : from[i - begin];
}

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  const int sequence = blockIdx.x / p.kv_heads;
  const Span span = p.absolute[sequence];
  const int before = origin(p, span.start), after = origin(p, span.length);
  const int staged = before / p.alignment * p.alignment;
  if constexpr (kMove != Unstage) describe(p, sequence, span, kMove == Shift ? after : staged);
  if (p.fault->raised) return;

  const Vector* from = p.from[blockIdx.z] + i64(blockIdx.x) * p.from_rows * p.row_vectors;
  Vector* to = p.to[blockIdx.z] + i64(blockIdx.x) * p.to_rows * p.row_vectors;
  if constexpr (kMove == Shift) {
    if (after > before) shift(p, to, after - before, span.start - after);
  } else if constexpr (kMove == Stage) {
    copy(p, to, from, before - staged, span.start - before);
  } else {
    const int kept = span.length - after;
    copy(p, to, from + i64(after - staged) * p.row_vectors, 0, kept);
    copy(p, to + i64(kept) * p.row_vectors, from, p.capacity - kept, 0);
  }
}
