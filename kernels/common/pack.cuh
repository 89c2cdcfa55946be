// Neighbouring elements that move as one, or in whole vectors.
#pragma once

#include "common/kernel.cuh"

template <class V, int kCount>
struct alignas(smaller(sizeof(V) * kCount, sizeof(Vector))) Pack {
  V at[kCount];
};
