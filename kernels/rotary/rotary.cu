// Rotates the first 2 * half channels of each head of a contiguous tensor of T. A thread writes one element.
// A position outside the tables raises a fault, and its token is not rotated.
#include "common/fault.cuh"
#include "rotary/sections.cuh"

using T = ELEMENT;

constexpr int kThreads = 256;

struct Params {
  T* out;
  const T* in;
  const TABLE* cos;
  const TABLE* sin;
  const i64* positions;  // or null, if the tables have a row for each token
  i64 count, head_size, half, table_rows;
  i64 tokens, token_stride, sequence_stride;
  i64 sections[3];  // how many angles follow each row of `positions`
  i64 positions_stride;
  int sections_interleaved;
  int interleaved;
  int one_position;  // positions[0] is that of each sequence's first token
  Checker checker;
};

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= p.count) return;
  const i64 channel = index % p.head_size, token = index / p.token_stride % p.tokens;
  const bool second = p.interleaved ? channel % 2 : channel >= p.half;
  const i64 pair = p.interleaved ? channel / 2 : channel - (second ? p.half : 0);
  const int section = pair < p.half ? section_of(p.sections, p.sections_interleaved, pair) : 0;
  i64 row = index / p.sequence_stride * p.tokens + token;
  if (p.positions)
    row = p.one_position ? i64(u64(p.positions[0]) + token) : p.positions[section * p.positions_stride + row];
  const bool in_table = row >= 0 && row < p.table_rows;
  if (!in_table) p.checker.raise(row, p.table_rows);
  if (!in_table || channel >= 2 * p.half) {
    p.out[index] = p.in[index];
    return;
  }
  const i64 distance = p.interleaved ? 1 : p.half;
  const i64 angle = row * p.half + pair;
  const float other = second ? to_float(p.in[index - distance]) : -to_float(p.in[index + distance]);
  p.out[index] = from_float<T>(fmaf(to_float(p.in[index]), to_float(p.cos[angle]), other * to_float(p.sin[angle])));
}
