// `wgmma` with both operands in shared memory (sm_90a). It has no host twin.
#pragma once

#include "ptx/wgmma.cuh"

// c (64 x 2 kSums) = a (64 x 16) * b, plus c if `accumulate`. An operand's rows run along k unless it is transposed.
template <class T, bool kTransposedA, bool kTransposedB, int kSums>
DEVICE void wgmma_shared(float (&c)[kSums], u64 a, u64 b, bool accumulate) {
#define NIBBLE_INPUTS "l"(a), "l"(b), "n"(int(kTransposedA)), "n"(int(kTransposedB))
  static_assert(kSums == 32 || kSums == 64 || kSums == 128, "no such shape is spelled out");
  NIBBLE_WGMMA(64, 32, "%33, %34, keep, 1, 1, %35, %36", NIBBLE_INPUTS);
  NIBBLE_WGMMA(128, 64, "%65, %66, keep, 1, 1, %67, %68", NIBBLE_INPUTS);
  NIBBLE_WGMMA(256, 128, "%129, %130, keep, 1, 1, %131, %132", NIBBLE_INPUTS);
#undef NIBBLE_INPUTS
}
