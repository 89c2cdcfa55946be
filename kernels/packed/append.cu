// Encodes a step's keys and values into the cache and, for the flash kernels, rotates its queries. With RECENT
// it also writes them to `fresh`.
//
// Parameters: those of encode.cuh. A warp takes one KV head of one token, and the query heads that share it.
// After a fault it writes nothing.
#include "packed/encode.cuh"

using namespace packed;

struct Params {
  Problem<Variant> problem;
  Projections<T> in;
  HeadConstants<T> constants;
  Centring centring;
  T* queries;       // [batch, tokens, heads, P], or null
  ExactRow* fresh;  // [batch, tokens, KV heads], with RECENT
};

constexpr int kWarps = 4;

NIBBLE_SHARED_BYTES(kWarps * sizeof(Staging));

NIBBLE_KERNEL(kWarps* kWarp, 1) {
  // It does not release the next launch. Placed beside these few blocks, that one would put two of its own on some
  // multiprocessors, and so would all after it in the chain: a step of four tokens then takes a third longer.
  await_previous();
  const Problem<Variant>& problem = p.problem;
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  const u32 task = blockIdx.x * kWarps + warp, row = task / problem.kv_heads;
  const int kv_head = task % problem.kv_heads;
  if (row >= problem.all_tokens()) return;

  const auto load = [&](Role role, int head) { return Head::Lanes::load(head_at(p.in, role, row, head), lane); };
  const Head::Lanes key = load(kKey, kv_head), value = load(kValue, kv_head);
  Head::Lanes next = load(kQuery, kv_head * problem.group);
  const auto token = problem.token(row);
  if (problem.fault->raised || token.is_padding()) return;
  const Rotator rotate(p.constants, p.centring, row, token.position, kv_head,
                       reinterpret_cast<Staging*>(shared_memory())[warp], lane);
  if (token.is_stored) {
    const auto rotated = [&](Role role, const Head::Lanes& head) {
      const Rotated x = rotate(role, head);
      if constexpr (kHasRecent) x.store_exact(p.fresh[task].sides[role == kValue]);
      return x;
    };
    rotated(kKey, key).store_row<Keys>(Keys::row(problem.keys, problem.row_index(token, kv_head)));
    rotated(kValue, value).store_row<Values>(Values::row(problem.values, problem.row_index(token, kv_head)));
  }
  if (!p.queries) return;
#pragma unroll 1
  for (int i = 0; i < problem.group; ++i) {
    const Head::Lanes query = next;
    next = load(kQuery, kv_head * problem.group + smaller(i + 1, problem.group - 1));
    rotate(kQuery, query).store_query(p.queries + (i64(task) * problem.group + i) * kPadded);
  }
}
