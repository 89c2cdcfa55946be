// Moves the rows of a cache that keeps only its newest tokens, so that attention can treat it as an ordinary one.
//
// Parameters: UNIT, a type that divides the rows; MOVE. `Shift` evicts in place ahead of one token. More tokens may
// need rows that will not be kept, so `Stage` copies the cache to a larger one, and `Unstage` copies back what is kept.
// The first two also give the step's spans, in rows of what they wrote, and its positions. After a fault no row moves.
//
// blockIdx.x is one head of one sequence, and blockIdx.z picks keys or values.
#include "attention/span.cuh"
#include "common/fault.cuh"

using Unit = UNIT;
enum Move { Shift, Stage, Unstage };

struct Params {
  const Unit* from[2];
  Unit* to[2];
  const Span* absolute;  // in positions
  const Fault* fault;
  Span* spans;
  i64* positions;  // [batch, tokens], or null
  int row_units[2];
  int kv_heads, tokens, from_rows, to_rows;
  int capacity, window;
  int alignment;  // a staged row's position and index are equal modulo this
};

constexpr Move kMove = MOVE;
constexpr int kThreads = 512;

DEVICE int row_units(const Params& p) { return p.row_units[blockIdx.z]; }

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

// A block owns two units of every row, so no other touches what it reads. It loads a batch of rows before it stores
// any, and later batches read only rows above those stored.
DEVICE void shift(const Params& p, Unit* cache, int distance, int rows) {
  constexpr int kAtOnce = 8, kLanes = kThreads / 2;
  const int unit = blockIdx.y * 2 + threadIdx.x % 2;
  const int own_rows = unit < row_units(p) ? rows : 0;
  for (int first = 0; first < rows; first += kAtOnce * kLanes) {
    Unit held[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * kLanes + threadIdx.x / 2;
      if (row < own_rows) held[i] = cache[i64(row + distance) * row_units(p) + unit];
    }
    sync_block();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * kLanes + threadIdx.x / 2;
      if (row < own_rows) cache[i64(row) * row_units(p) + unit] = held[i];
    }
  }
}

// Writes `zeros` rows of zeros, then `rows` rows of `from`.
DEVICE void copy(const Params& p, Unit* to, const Unit* from, int zeros, int rows) {
  const i64 begin = i64(zeros) * row_units(p), end = begin + i64(rows) * row_units(p);
#pragma unroll 4
  for (i64 i = blockIdx.y * kThreads + threadIdx.x; i < end; i += gridDim.y * kThreads)
    to[i] = i < begin ? Unit{} : from[i - begin];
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

  const Unit* from = p.from[blockIdx.z] + i64(blockIdx.x) * p.from_rows * row_units(p);
  Unit* to = p.to[blockIdx.z] + i64(blockIdx.x) * p.to_rows * row_units(p);
  if constexpr (kMove == Shift) {
    if (after > before) shift(p, to, after - before, span.start - after);
  } else if constexpr (kMove == Stage) {
    copy(p, to, from, before - staged, span.start - before);
  } else {
    const int kept = span.length - after;
    copy(p, to, from + i64(after - staged) * row_units(p), 0, kept);
    copy(p, to + i64(kept) * row_units(p), from, p.capacity - kept, 0);
  }
}
