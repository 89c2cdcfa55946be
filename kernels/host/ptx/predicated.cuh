// Host twin of ptx/predicated.cuh.
#pragma once

#include "common/pairs.cuh"

DEVICE u32 load_if(bool valid, const u32* from) { return valid ? *from : 0; }
DEVICE Float2 load_if(bool valid, const Float2* from, Float2 otherwise) { return valid ? *from : otherwise; }

template <class V>
DEVICE void store_if(bool valid, V* to, V value) {
  if (valid) *to = value;
}

DEVICE void store_if(bool valid, float* to, float x, float y) {
  store_if(valid, reinterpret_cast<Float2*>(to), {x, y});
}
