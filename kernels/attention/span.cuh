// Where one sequence's tokens lie in its cache.
#pragma once

#include "common/kernel.cuh"

// This step's tokens go to rows `start` and up, and rows from `length` on hold nothing. In a right-padded first prompt
// there are more tokens than such rows. A sequence with bad lengths gets {0, 0}.
struct alignas(8) Span {
  int start, length;
};
