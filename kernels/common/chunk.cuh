// Up to eight strided elements that one thread holds. They move as whole vectors where they are contiguous and aligned.
#pragma once

#include "common/kernel.cuh"

constexpr int kChunk = 8;

template <class V>
struct alignas(sizeof(V) == 1 ? 8 : 16) Chunk {
  V at[kChunk];

  static DEVICE bool fits(const V* first, i64 stride, int count) {
    return stride == 1 && count == kChunk && reinterpret_cast<u64>(first) % alignof(Chunk) == 0;
  }
};

// A short chunk repeats its last element, so that it holds only real values.
template <class V>
DEVICE Chunk<V> load_chunk(const V* first, i64 stride, int count) {
  if (Chunk<V>::fits(first, stride, count)) return *reinterpret_cast<const Chunk<V>*>(first);
  Chunk<V> chunk;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) chunk.at[i] = first[smaller(i, count - 1) * stride];
  return chunk;
}

template <class V>
DEVICE void store_chunk(V* first, i64 stride, int count, const Chunk<V>& chunk) {
  if (Chunk<V>::fits(first, stride, count)) {
    *reinterpret_cast<Chunk<V>*>(first) = chunk;
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i < count) first[i * stride] = chunk.at[i];
  }
}

// Floats are computed in fp32; integers and booleans in 64 bits.
template <class V>
DEVICE auto widen(V x) {
  if constexpr (kSame<V, f16> || kSame<V, bf16> || kSame<V, f32>) {
    return to_float(x);
  } else {
    return i64(x);
  }
}

template <class V, class Wide>
DEVICE V narrow(Wide x) {
  if constexpr (kSame<V, f16> || kSame<V, bf16>) {
    return from_float<V>(float(x));
  } else {
    return V(x);
  }
}
