// Normalises and rotates queries and keys, writes the queries to scratch, and appends keys and values to the cache.
// A warp takes kWarpHeads heads of one token, counting through Q, K and V. After a fault it writes nothing.
//
// Parameters: those of variant.cuh for the cache and the head.
#include "attention/variant.cuh"

struct Params {
  Problem<Variant> problem;
  Projections<T> in;
  HeadConstants<T> constants;
  CacheScales scales;
  T* queries;  // [batch, tokens, heads, head size]; or null, if the next launch prepares them itself
};

using Head = Variant::Head;
constexpr int kWarps = 4, kThreads = kWarps * kWarp, kWarpHeads = 6;

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  const Problem<Variant>& problem = p.problem;
  const int lane = threadIdx.x % kWarp, heads = problem.heads(), all_heads = heads + 2 * problem.kv_heads;
  const int first = (p.queries ? 0 : heads) + (blockIdx.y * kWarps + threadIdx.x / kWarp) * kWarpHeads;
  const i64 row = blockIdx.x;
  if (first >= all_heads) return;

  Head::Lanes vectors[kWarpHeads];
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    const int head = smaller(first + i, all_heads - 1), k = head - heads, v = k - problem.kv_heads;
    vectors[i] = Head::Lanes::load(k < 0   ? p.in.q + row * p.in.q_stride + head * Head::kQuerySpacing
                                   : v < 0 ? p.in.k + row * p.in.k_stride + k * kHead
                                           : p.in.v + row * p.in.v_stride + v * kHead,
                                   lane);
  }
  const auto token = problem.token(blockIdx.x);
  if (problem.fault->raised || token.is_padding()) return;
  const Head transform(p.constants, row, token.position, lane);
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    const int head = first + i, k = head - heads, v = k - problem.kv_heads;
    if (v < 0) transform.apply(vectors[i], k >= 0, lane);
    if (k < 0) {
      vectors[i].store(p.queries + (row * heads + head) * kHead, lane);
    } else if (head < all_heads && token.is_stored) {
      const int kv_head = v < 0 ? k : v;
      store_row<Variant>(cache_row(problem, v >= 0, problem.row_index(token, kv_head)), vectors[i], p.scales, v >= 0,
                         kv_head, lane);
    }
  }
}
