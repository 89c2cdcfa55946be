// Checks a step's lengths and positions, once for all layers, and turns them into spans. One block.
#include "attention/span.cuh"
#include "common/fault.cuh"

struct Params {
  const int* last_rows;  // seqlens_k
  const i64* positions;  // [batch, tokens], or null
  Span* spans;
  Checker too_short, too_long, past_missing, beyond_total, beyond_table;
  int batch, tokens;
  int first_prompt;
  int cache_rows, past_rows, table_rows;  // the least over the layers
  int columns;                            // of a bias or of reported scores
};

constexpr int kThreads = 128;

DEVICE Span check(const Params& p, i64 length) {
  const i64 least = p.first_prompt ? 1 : p.tokens, start = p.first_prompt ? 0 : length - p.tokens;
  if (length < least) {
    p.too_short.raise(length, least);
  } else if (length > p.cache_rows) {
    p.too_long.raise(length, p.cache_rows);
  } else if (start > p.past_rows) {
    p.past_missing.raise(start, p.past_rows);
  } else if (length > p.columns) {
    p.beyond_total.raise(length, p.columns);
  } else if (!p.positions && start + p.tokens > p.table_rows) {
    p.beyond_table.raise(start + p.tokens - 1, p.table_rows);
  } else {
    return {int(start), int(p.first_prompt ? smaller<i64>(length, p.tokens) : length)};
  }
  return {0, 0};
}

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  for (int b = threadIdx.x; b < p.batch; b += kThreads) p.spans[b] = check(p, i64(p.last_rows[b]) + 1);
  if (!p.positions) return;
  for (i64 i = threadIdx.x; i < i64(p.batch) * p.tokens; i += kThreads)
    if (p.positions[i] < 0 || p.positions[i] >= p.table_rows) p.beyond_table.raise(p.positions[i], p.table_rows);
}
