// What the attention kernels are told about one node.
//
// The templates in this namespace take a variant `V`: a struct of compile-time settings, which variant.cuh lists. They
// read no macro, so one kernel may hold several variants.
#pragma once

#include "attention/codes.cuh"
#include "attention/span.cuh"
#include "common/fault.cuh"
#include "common/link.cuh"

namespace attention {

// How a cache is laid out. A row is one head of one token.
enum class Layout {
  Contiguous,  // [batch, KV heads, cache rows, row]
  HeadMajor,   // [blocks, KV heads, block size, row]
  TokenMajor,  // [blocks, block size, KV heads, row]
};

template <class V>
constexpr bool kIsPaged = V::kLayout != Layout::Contiguous;

// The bytes of a row of floats or of ONNX Runtime's codes.
template <class V>
constexpr int kRowBytes =
    V::kCode == Code::None ? V::kHead * sizeof(typename V::T) : V::kHead * kCodeBits<V::kCode> / 8;

// The view through which all kernels find a step's tokens and the rows of its caches. Its two forms have one interface.
template <class V, bool kPaged = kIsPaged<V>>
struct Problem;

// Every sequence has the same number of tokens, and a stretch of the cache to itself.
template <class V>
struct Problem<V, false> {
  using Span = ::Span;

  typename V::T* keys;
  typename V::T* values;
  const Span* spans;
  const Fault* fault;
  int batch, tokens, kv_heads;
  int group;  // query heads that share a KV head
  int cache_rows;
  int window;  // keys that a query sees, its own included

  DEVICE int heads() const { return kv_heads * group; }
  DEVICE bool is_causal() const { return true; }
  DEVICE int all_tokens() const { return batch * tokens; }
  DEVICE int tokens_of(Span) const { return tokens; }

  // Of a sequence's token in the node's inputs and output.
  DEVICE i64 token_row(int sequence, Span, int token) const { return i64(sequence) * tokens + token; }

  // Where a row of a sequence lies in the cache, counted in rows.
  DEVICE i64 row_index(int sequence, int kv_head, int row) const {
    return (i64(sequence) * kv_heads + kv_head) * cache_rows + row;
  }
  DEVICE i64 cache_offset(int sequence, int kv_head) const { return row_index(sequence, kv_head, 0) * V::kHead; }

  // The rows before this one must not be read.
  DEVICE int first_held(Span) const { return 0; }

  // A row of the node's inputs, as the kernels that append see it.
  struct Token {
    int sequence, position;
    bool is_stored;

    DEVICE bool is_padding() const { return false; }
  };
  DEVICE Token token(u32 row) const {
    const Span span = spans[row / tokens];
    const int position = span.start + row % tokens;
    return {int(row / tokens), position, position < span.length};
  }
  DEVICE i64 row_index(const Token& token, int kv_head) const {
    return row_index(token.sequence, kv_head, token.position);
  }
};

// The sequences' tokens lie end to end, and their rows in the blocks that a table lists.
template <class V>
struct Problem<V, true> {
  using Span = RaggedSpan;

  typename V::T* keys;
  typename V::T* values;
  const Span* spans;  // [batch + 1]; the last is that of the padding
  const Fault* fault;
  const int* table;        // [batch, columns]
  const TokenSlot* slots;  // [tokens]
  int batch, tokens, kv_heads, group, columns;
  int block_shift;  // a block has 2^block_shift rows, 16 at least
  int window, causal;

  DEVICE int heads() const { return kv_heads * group; }
  DEVICE bool is_causal() const { return causal; }
  DEVICE int all_tokens() const { return tokens; }
  DEVICE int tokens_of(Span span) const { return span.length - span.start; }
  DEVICE i64 token_row(int, Span span, int token) const { return span.first_token + token; }

  DEVICE int block_of(int sequence, int row) const { return table[i64(sequence) * columns + (row >> block_shift)]; }
  DEVICE int within_block(int row) const { return row & ((1 << block_shift) - 1); }
  // From one row of a head to the next, counted in rows.
  DEVICE int row_step() const { return V::kLayout == Layout::TokenMajor ? kv_heads : 1; }

  DEVICE i64 index_in(int block, int kv_head, int row) const {
    if constexpr (V::kLayout == Layout::TokenMajor)
      return i64(block << block_shift | within_block(row)) * kv_heads + kv_head;
    return (i64(block) * kv_heads + kv_head) << block_shift | within_block(row);
  }
  DEVICE i64 row_index(int sequence, int kv_head, int row) const {
    return index_in(block_of(sequence, row), kv_head, row);
  }

  // Blocks that have left the window may have been given away.
  DEVICE int first_held(Span span) const { return larger(span.start + 1 - window, 0) >> block_shift << block_shift; }

  struct Token {
    int slot, position;
    bool is_stored;

    DEVICE bool is_padding() const { return position < 0; }
  };
  DEVICE Token token(u32 row) const {
    const TokenSlot place = slots[row];
    return {place.slot, place.position, place.slot >= 0};
  }
  DEVICE i64 row_index(const Token& token, int kv_head) const {
    return index_in(token.slot >> block_shift, kv_head, token.slot);
  }
};

// The row at this index, in the keys' cache or in the values'.
template <class V>
DEVICE u8* cache_row(const Problem<V>& problem, bool values, i64 index) {
  return reinterpret_cast<u8*>(values ? problem.values : problem.keys) + index * kRowBytes<V>;
}

// Q, K and V as the node receives them: a row for each token, aligned to 16 bytes.
template <class T>
struct Projections {
  const T* q;
  const T* k;
  const T* v;
  i64 q_stride, k_stride, v_stride;
};

// What the norms and the rotation of a head need.
template <class T>
struct HeadConstants {
  const T* cos;  // both [positions, rotated channels / 2]
  const T* sin;
  const i64* positions;  // [batch, tokens], or null to count from the span's start
  const T* q_gain;
  const T* k_gain;
  float epsilon;
  int positions_stride;  // of gated attention, which has three rows of positions
};

}  // namespace attention
