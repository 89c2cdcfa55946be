// Loads that skip L1. A kernel needs them for what it reads before its wait if a recent launch wrote it, since only
// the wait clears L1 of what an earlier user of that memory left there; and for what other blocks write meanwhile.
#pragma once

#include "common/kernel.cuh"

// V has 2, 4 or 16 bytes.
template <class V>
DEVICE V load_coherent(const V* from) {
  V value;
  if constexpr (sizeof(V) == 2) {
    asm volatile("ld.relaxed.gpu.global.b16 %0, [%1];" : "=h"(reinterpret_cast<u16&>(value)) : "l"(from) : "memory");
  } else if constexpr (sizeof(V) == 4) {
    asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(reinterpret_cast<u32&>(value)) : "l"(from) : "memory");
  } else {
    static_assert(sizeof(V) == 16 && alignof(V) == 16, "no such load is spelled out");
    u32(&words)[4] = reinterpret_cast<Vector&>(value).word;
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from)
                 : "memory");
  }
  return value;
}

// `value` unless `valid`.
DEVICE Vector load_coherent_if(bool valid, const Vector* from, Vector value = {}) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(value.word[0]), "+r"(value.word[1]), "+r"(value.word[2]), "+r"(value.word[3])
               : "l"(from), "r"(int(valid))
               : "memory");
  return value;
}

DEVICE void store_coherent(u16* to, u16 value) {
  asm volatile("st.relaxed.gpu.global.b16 [%0], %1;" ::"l"(to), "h"(value) : "memory");
}
DEVICE void store_coherent(u32* to, u32 value) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}
DEVICE void store_coherent(Vector* to, Vector value) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.word[0]), "r"(value.word[1]),
               "r"(value.word[2]), "r"(value.word[3])
               : "memory");
}

// Comes between two looks at what other blocks are to write, and uses up a try. All lanes of the warp ask together, and
// one that `lacks` something may make the others look again too.
DEVICE bool polls_again(bool lacks, int& tries_left) { return __any_sync(~0u, lacks) && --tries_left > 0; }

// The same, but one lane that `has_some` may end the wait for all.
DEVICE bool polls_for_any(bool lacks, bool has_some, int& tries_left) {
  return polls_again(lacks & !__any_sync(~0u, has_some), tries_left);
}
