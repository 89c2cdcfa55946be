// Writes the rows that a step can see as scale times level, still rotated, for the flash kernels.
//
// Parameters: those of recent.cuh; NEWEST. blockIdx.x is one KV head of every n-th sequence, and blockIdx.z picks keys
// or values. Unlike elsewhere, levels have their documented size here, at which no product overflows.
//
// With RECENT the first rows are the exact ones. A second launch, with NEWEST, follows the pass over the distant keys.
// It writes nothing but the exact rows in the queries' windows, over the others.
//
// Sequences that share a block of a paged cache share its expanded copy too, since they write the same there. That does
// not hold for exact rows, of which each has its own. So such blocks get private copies, and the flash kernels a table
// that names those.
#include "attention/long_sequences.cuh"
#include "common/pairs.cuh"
#include "packed/recent.cuh"

using namespace packed;

#ifndef NEWEST
#define NEWEST false
#endif

// Each long sequence has `each` blocks from `first` on: one for its first rows, and the others for its newest.
struct PrivateBlocks {
  int* table;  // as the problem's, or null if there are none
  int first, each;
  int by_sequence;  // whether they are numbered by the sequence; if not, by its first token over `least_tokens`
};

struct Params {
  Problem<Variant> problem;
  Vector* expanded[2];  // laid out as the caches are, with rows of P
  int tile_keys;        // the flash kernels read whole tiles
  int least_tokens;     // sequences with fewer do not go to them
  PrivateBlocks own;
  Recent recent;
};

constexpr int kThreads = 256, kRowVectors = kPadded / 8, kRows = kThreads / kRowVectors;

// The expanded copy of a block of the table.
template <class V>
DEVICE int expanded_block(const Params& p, const Problem<V>& problem, RaggedSpan span, int column) {
  // No other sequence has the blocks that this one writes to.
  const int before_own = (span.start >> problem.block_shift) - column;
  const bool is_newest = column >= larger(span.start + 1 - kRecent, 0) >> problem.block_shift;
  if (!kHasRecent || before_own <= 0 || !(column == 0 || is_newest))
    return problem.block_of(span.sequence, column << problem.block_shift);
  const int number = p.own.by_sequence ? span.sequence : span.first_token / p.least_tokens;
  return p.own.first + number * p.own.each + (column == 0 ? 0 : before_own);
}

// Where a row of the block's KV head goes, counted in rows.
template <class V>
DEVICE i64 expanded_index(const Params& p, const Problem<V>& problem, int sequence, typename Problem<V>::Span span,
                          int row) {
  const int kv_head = blockIdx.x % problem.kv_heads;
  if constexpr (kIsPaged<V>) {
    return problem.index_in(expanded_block(p, problem, span, row >> problem.block_shift), kv_head, row);
  } else {
    return problem.row_index(sequence, kv_head, row);
  }
}

template <class V>
DEVICE void write_table(const Params& p, const Problem<V>& problem, typename Problem<V>::Span span) {
  if constexpr (kIsPaged<V> && kHasRecent) {
    if (blockIdx.x % problem.kv_heads + blockIdx.y + blockIdx.z > 0) return;
    for (int column = threadIdx.x; column < problem.columns; column += kThreads)
      p.own.table[i64(span.sequence) * problem.columns + column] = expanded_block(p, problem, span, column);
  }
}

DEVICE void copy_exact(const Params& p, int sequence, Range positions) {
  const Problem<Variant>& problem = p.problem;
  const int kv_head = blockIdx.x % problem.kv_heads, vector = threadIdx.x % kRowVectors;
  const auto span = problem.spans[sequence];
  const ExactRows rows(p.recent, problem, sequence, span, kv_head);
  const int first = positions.begin + blockIdx.y * kRows + threadIdx.x / kRowVectors;
  for (int position = first; position < positions.end; position += gridDim.y * kRows) {
    Vector x = reinterpret_cast<const Vector*>(rows[position].sides[blockIdx.z])[vector];
    if constexpr (!kSame<T, f16>) {
#pragma unroll
      for (u32& pair : x.word) pair = pack_pair<T>(low_of<f16>(pair), high_of<f16>(pair));
    }
    p.expanded[blockIdx.z][expanded_index(p, problem, sequence, span, position) * kRowVectors + vector] = x;
  }
}

DEVICE void copy_newest(const Params& p, int sequence) {
  const auto span = p.problem.spans[sequence];
  copy_exact(p, sequence, {larger(span.start + 1 - p.problem.window, 0), span.length});
}

template <class F>
DEVICE void expand(const Params& p, T* cache, int sequence) {
  // Lane i holds the level of turbo code i.
  const float level = F::value(threadIdx.x % kWarp) * (F::kStep / kRootOfPadded);
  const Problem<Variant>& problem = p.problem;
  const int vector = threadIdx.x % kRowVectors;
  const auto span = problem.spans[sequence];
  write_table(p, problem, span);
  const int first_tile = larger(span.start + 1 - problem.window, 0) / p.tile_keys;
  const int begin = larger(first_tile * p.tile_keys, problem.first_held(span));
  if constexpr (kHasRecent) copy_exact(p, sequence, {begin, smaller(kFirst, span.length)});
  Vector* to = p.expanded[blockIdx.z] + vector;
  for (int first = begin + blockIdx.y * kRows; first < span.length; first += gridDim.y * kRows) {
    const int index = first + threadIdx.x / kRowVectors;
    const i64 place = problem.row_index(sequence, blockIdx.x % problem.kv_heads, smaller(index, span.length - 1));
    const u8* row = F::row(cache, place);
    const u16* low = reinterpret_cast<const u16*>(row + F::kHeader + vector * F::kLowBits);
    const u32 top = F::kBits == 3 ? row[F::kTopBitsAt + vector] : 0;
    const float scale = F::scale(row);
    float x[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int bit = i * F::kLowBits, code = (low[bit / 16] >> bit % 16 & ((1 << F::kLowBits) - 1)) | (top >> i & 1)
                                                                                                           << 2;
      x[i] = scale * (F::kTurbo ? shuffle(level, code) : F::value(code) * (F::kStep / kRootOfPadded));
    }
    if (index < span.length && (!kHasRecent || index >= kFirst))
      to[expanded_index(p, problem, sequence, span, index) * kRowVectors] = {
          {pack_pair<T>(x[0], x[1]), pack_pair<T>(x[2], x[3]), pack_pair<T>(x[4], x[5]), pack_pair<T>(x[6], x[7])}};
  }
}

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  if (p.problem.fault->raised) return;
  each_long_sequence(p.problem, p.least_tokens, [&](int sequence) {
    if constexpr (NEWEST) {
      copy_newest(p, sequence);
    } else {
      blockIdx.z == 0 ? expand<Keys>(p, p.problem.keys, sequence) : expand<Values>(p, p.problem.values, sequence);
    }
  });
}
