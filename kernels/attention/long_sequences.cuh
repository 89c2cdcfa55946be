// For the kernels that expand a cache: blockIdx.x is one KV head of every n-th sequence.
#pragma once

#include "attention/problem.cuh"
#include "ptx/warp_max.cuh"

namespace attention {

// Calls `visit` with each of the block's sequences that has at least `least_tokens`. A busy step has hundreds of short
// ones and a few of those, so a warp looks at 32 at once. All its lanes must ask.
template <class V, class Visit>
DEVICE void each_long_sequence(const Problem<V>& problem, int least_tokens, Visit visit) {
  const int stride = gridDim.x / problem.kv_heads;
  for (i64 first = blockIdx.x / problem.kv_heads; first < problem.batch; first += i64(kWarp) * stride) {
    const i64 own = first + i64(threadIdx.x % kWarp) * stride;
    // Counted from 1, so that 0 is none.
    u32 waiting = own < problem.batch && problem.tokens_of(problem.spans[own]) >= least_tokens ? own + 1 : 0;
    while (const u32 next = warp_largest(waiting)) {
      visit(int(next - 1));
      if (waiting == next) waiting = 0;
    }
  }
}

}  // namespace attention
