// Raises a fault if a sequence has gone back so far that a later token has taken an exact row that the step would read.
//
// Parameters: those of recent.cuh, with the padded head size. A warp takes one KV head of one sequence.
//
// Nothing stores how long a sequence has been. But a token's exact key and its packed one are made of the same numbers,
// so no channel of theirs has opposite signs, where about half of another token's do. The ring loses its oldest row
// first, so only the oldest that the step reads is compared.
#include "packed/recent.cuh"

using namespace packed;

struct Params {
  const Span* spans;
  const u8* keys;        // [batch, KV heads, cache rows, row]
  const ExactRow* rows;  // [batch, KV heads, kHeadRows]
  Checker gone_back;
  int kv_heads, cache_rows;
};

NIBBLE_KERNEL(kWarp, 1) {
  release_next();
  await_previous();
  const int start = p.spans[blockIdx.x / p.kv_heads].start, oldest = larger(start + 1 - kRecent, kFirst);
  if (oldest >= start) return;
  const u8* packed = p.keys + (i64(blockIdx.x) * p.cache_rows + oldest) * Keys::kBytes;
  const f16* exact = p.rows[i64(blockIdx.x) * kHeadRows + ExactRows::row_of(oldest)].sides[0];
  bool differs = false;
#pragma unroll
  for (int i = 0; i < kLaneChannels; ++i) {
    const int channel = i * kWarp + threadIdx.x;
    differs |= Keys::scale(packed) * Keys::value(Keys::code(packed, channel)) * to_float(exact[channel]) < 0;
  }
  if (differs) p.gone_back.raise(start, kSpare);
}
