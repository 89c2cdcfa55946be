// Moves a step's exact rows into the rings, once all its queries have read those. It takes the sequences with more
// than kSpare tokens; decode.cu does the same for the others.
//
// Parameters: those of recent.cuh. A block takes one KV head of one sequence. After a fault it writes nothing.
#include "packed/recent.cuh"

using namespace packed;

struct Params {
  Problem<Variant> problem;
  Recent recent;
};

NIBBLE_KERNEL(512, 1) {
  release_next();
  await_previous();
  const Problem<Variant>& problem = p.problem;
  if (problem.fault->raised) return;
  const int sequence = blockIdx.x / problem.kv_heads;
  const auto span = problem.spans[sequence];
  if (problem.tokens_of(span) > kSpare)
    ExactRows(p.recent, problem, sequence, span, blockIdx.x % problem.kv_heads).keep();
}
