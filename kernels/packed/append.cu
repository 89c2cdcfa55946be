// Encodes a step's keys and values into the cache and, for the flash kernels, rotates its queries.
//
// Parameters: those of encode.cuh. blockIdx.x is a token, and a warp takes `warp_heads` of its heads, counting through
// K, V and Q. After a fault it writes nothing.
#include "packed/encode.cuh"

struct Params {
  Problem problem;
  Projections in;
  HeadConstants constants;
  Centring centring;
  T* queries;  // [batch, tokens, heads, P], or null
  int all_heads, warp_heads;
};

constexpr int kWarps = 4;

DEVICE Head head_at(const Problem& problem, int index) {
  const int value = index - problem.kv_heads, query = value - problem.kv_heads;
  if (query >= 0) return {kQuery, query, kCentred ? query / problem.group : 0};
  return value >= 0 ? Head{kValue, value, value} : Head{kKey, index, index};
}

NIBBLE_KERNEL(kWarps* kWarp, 1) {
  release_next();
  await_previous();
  const Problem& problem = p.problem;
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  const int first = (blockIdx.y * kWarps + warp) * p.warp_heads, end = smaller(first + p.warp_heads, p.all_heads);
  const int sequence = blockIdx.x / problem.tokens;
  const i64 row = blockIdx.x;
  if (first >= end) return;

  HeadVector next = head_at(problem, first).load(p.in, row, lane);
  const Span span = problem.spans[sequence];
  if (problem.fault->raised) return;
  const int position = span.start + blockIdx.x % problem.tokens;
  const HeadTransform transform(p.constants, row, position, lane);
#pragma unroll 1
  for (int index = first; index < end; ++index) {
    const Head head = head_at(problem, index);
    const HeadVector vector = next;
    if (index + 1 < end) next = head_at(problem, index + 1).load(p.in, row, lane);
    Rotated rotated(head, p.centring, lane);
    rotated.take(vector, transform, reinterpret_cast<Staging*>(shared_memory())[warp]);
    if (head.role == kQuery) {
      rotated.store_query(p.queries + (row * problem.heads() + head.index) * kPadded);
    } else if (position < span.length) {
      rotated.store_row(cache_row(problem, head.role, sequence, head.kv_head, position));
    }
  }
}
