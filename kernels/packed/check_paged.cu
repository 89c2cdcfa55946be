// What check.cu does, for a ragged step. Its lengths, table and slots have been checked.
//
// Parameters: those of recent.cuh, with the padded head size. A warp takes one KV head of one sequence.
//
// Blocks are shared, so a token's packed key may come from another computation than its exact one, and small channels
// may differ in sign. So this weighs the channels that do. They hold half of the squared length of an unrelated key,
// and reach kMostOpposed only at an angle of about 40 degrees.
#include "packed/recent.cuh"

using namespace packed;

struct Params {
  const RaggedSpan* spans;
  const u8* keys;        // [blocks, KV heads, block size, row]
  const ExactRow* rows;  // [slots, KV heads, kHeadRows]
  Checker gone_back;
  int kv_heads;
  const int* table;  // [sequences, columns]
  const int* slots;  // [sequences, slot_columns]
  int columns, slot_columns, block_size;
  int seen;  // the newest tokens that a query sees exactly: kRecent, or a shorter window
};

constexpr float kMostOpposed = 1.f / 16;

NIBBLE_KERNEL(kWarp, 1) {
  release_next();
  await_previous();
  const i64 sequence = blockIdx.x / p.kv_heads, kv_head = blockIdx.x % p.kv_heads;
  const int start = p.spans[sequence].start, oldest = larger(start + 1 - p.seen, kFirst);
  if (shuffle(p.gone_back.fault->raised, 0) || oldest >= start) return;
  const i64 block = p.table[sequence * p.columns + oldest / p.block_size], slot = p.slots[sequence * p.slot_columns];
  const u8* row = p.keys + ((block * p.kv_heads + kv_head) * p.block_size + oldest % p.block_size) * Keys::kBytes;
  const ExactRow& kept = p.rows[(slot * p.kv_heads + kv_head) * kHeadRows + ExactRows::row_of(oldest)];
  const Channels exact = Channels::load(kept.sides[0], kPadded, threadIdx.x);
  Channels opposed;
#pragma unroll
  for (int i = 0; i < kLaneChannels; ++i) {
    const float level = Keys::scale(row) * Keys::value(Keys::code(row, threadIdx.x * kLaneChannels + i));
    opposed.at[i] = level * exact.at[i] < 0 ? exact.at[i] : 0.f;
  }
  const float limit = kMostOpposed * exact.squared_norm();
  if (opposed.squared_norm() > limit) p.gone_back.raise(start, kSpare);
}
