// Taking words of two 16-bit floats apart.
#pragma once

#include "common/kernel.cuh"

template <class T>
DEVICE float low_of(u32 pair) {
  return to_float(T{u16(pair)});
}
template <class T>
DEVICE float high_of(u32 pair) {
  return to_float(T{u16(pair >> 16)});
}

struct alignas(8) Float2 {
  float x, y;
};
struct alignas(16) Float4 {
  float at[4];
};
