// Chooses every token's experts (choice.cuh), and sorts the pairs into the groups of group.cuh.
//
// One block does both for a few tokens. For more, a first launch only chooses, a warp for each token, and leaves the
// experts in `rows`; a second launch, of one block, sorts them. batch.cu sorts for itself, and needs only the first.
#include "experts/choice.cuh"
#include "experts/group.cuh"

struct Params {
  Router router;
  float* shares;  // [tokens, slots], each token's in the order of their experts
  int* rows;      // likewise: each pair's row
  int* sources;   // each row's token
  Group* groups;
  int tokens, group_rows, most_groups;
  int chooses, sorts;
};

constexpr int kThreads = 1024, kWarps = kThreads / kWarp;
// While it is sorted, a pair is its expert in these bits, and above them its rank among that expert's pairs.
constexpr int kExpertBits = 10;
static_assert(1 << kExpertBits == kThreads, "each expert has a thread");

struct Totals {
  int rows, groups;
};

struct Shared {
  u32 counts[kThreads];  // by expert: first its pairs, then its first row
  Totals of_warps[kWarps];
  int pairs[MOST_PAIRS];  // stands in for `rows` if one launch does both
};

// The sums over this lane and those before it.
DEVICE Totals running_totals(Totals own, int lane) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int from = larger(lane - distance, 0);
    const Totals other = {shuffle(own.rows, from), shuffle(own.groups, from)};
    if (lane >= distance) own = {own.rows + other.rows, own.groups + other.groups};
  }
  return own;
}

// A thread takes an expert: it writes its groups, and replaces its count by its first row.
DEVICE void list_groups(const Params& p, Shared& shared, int warp, int lane) {
  const int expert = threadIdx.x, count = shared.counts[expert];
  const Totals own = {count, ceil_div(count, p.group_rows)}, in_warp = running_totals(own, lane);
  if (lane == kWarp - 1) shared.of_warps[warp] = in_warp;
  sync_block();
  const Totals of_warp = shared.of_warps[lane], in_block = running_totals(of_warp, lane);
  const int first_row = shuffle(in_block.rows - of_warp.rows, warp) + in_warp.rows - own.rows;
  const int first_group = shuffle(in_block.groups - of_warp.groups, warp) + in_warp.groups - own.groups;
  const int all_groups = shuffle(in_block.groups, kWarp - 1);
  shared.counts[expert] = first_row;
  for (int i = 0; i < own.groups; ++i)
    p.groups[first_group + i] = {expert, first_row + i * p.group_rows, smaller(p.group_rows, count - i * p.group_rows)};
  for (int i = all_groups + threadIdx.x; i < p.most_groups; i += kThreads) p.groups[i] = {};
}

NIBBLE_SHARED_BYTES(sizeof(Shared));

NIBBLE_KERNEL(kThreads, 1) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, slots = p.router.slots();
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  int* pairs = p.chooses && p.sorts ? shared.pairs : p.rows;
  shared.counts[threadIdx.x] = 0;
  preload(p);
  await_previous();
  // Only now, so that the next launch finds every multiprocessor alike and spreads evenly over them.
  release_next();

  for (int token = warp * gridDim.x + blockIdx.x; p.chooses && token < p.tokens; token += gridDim.x * kWarps) {
    const Choice choice(p.router, token, lane);
    const int pair = token * slots + choice.place();
    const float share = choice.share();
    if (lane < slots) pairs[pair] = choice.expert, p.shares[pair] = share;
  }
  if (!p.sorts) return;

  sync_block();
#pragma unroll 4
  for (int pair = threadIdx.x; pair < p.tokens * slots; pair += kThreads)
    pairs[pair] |= atomic_add(&shared.counts[pairs[pair]], 1) << kExpertBits;
  sync_block();
  list_groups(p, shared, warp, lane);
  sync_block();
#pragma unroll 4
  for (int pair = threadIdx.x; pair < p.tokens * slots; pair += kThreads) {
    const int row = shared.counts[pairs[pair] % kThreads] + (pairs[pair] >> kExpertBits);
    p.rows[pair] = row;
    p.sources[row] = pair / slots;
  }
}
