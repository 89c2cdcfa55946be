// Loads and stores of global memory under a predicate. An `if` would become a branch around the work on the address
// and the value, and a run of those is a chain in which no two overlap.
#pragma once

#include "common/pairs.cuh"

// Zero unless `valid`.
DEVICE u32 load_if(bool valid, const u32* from) {
  u32 value = 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1];}"
               : "+r"(value)
               : "l"(from), "r"(int(valid))
               : "memory");
  return value;
}

DEVICE Vector load_if(bool valid, const Vector* from, Vector otherwise) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(otherwise.word[0]), "+r"(otherwise.word[1]), "+r"(otherwise.word[2]), "+r"(otherwise.word[3])
               : "l"(from), "r"(int(valid))
               : "memory");
  return otherwise;
}

DEVICE Float2 load_if(bool valid, const Float2* from, Float2 otherwise) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.f32 {%0, %1}, [%2];}"
               : "+f"(otherwise.x), "+f"(otherwise.y)
               : "l"(from), "r"(int(valid))
               : "memory");
  return otherwise;
}

DEVICE void store_if(bool valid, u32* to, u32 value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1;}" ::"l"(to), "r"(value), "r"(int(valid))
               : "memory");
}

DEVICE void store_if(bool valid, u16* to, u16 value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1;}" ::"l"(to), "h"(value), "r"(int(valid))
               : "memory");
}

DEVICE void store_if(bool valid, Vector* to, Vector value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
               "r"(value.word[0]), "r"(value.word[1]), "r"(value.word[2]), "r"(value.word[3]), "r"(int(valid))
               : "memory");
}

// Two floats, aligned to 8 bytes.
DEVICE void store_if(bool valid, float* to, float x, float y) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.f32 [%0], {%1, %2};}" ::"l"(to), "f"(x), "f"(y),
               "r"(int(valid))
               : "memory");
}
