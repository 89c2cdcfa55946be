// A token's output from those of its experts. All kernels that add them up go through this, and so give the same bits.
#pragma once

#include "ptx/coherent.cuh"

// Where the down projection has put the outputs of a token's experts, and their shares. It may be read before the wait.
template <int kSlots>
struct TokenPairs {
  int rows[kSlots];
  float shares[kSlots];

  DEVICE TokenPairs(const int* all_rows, const float* all_shares, int token) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      rows[slot] = load_coherent(all_rows + token * kSlots + slot);
      shares[slot] = load_coherent(all_shares + token * kSlots + slot);
    }
  }
};

template <class T>
struct Mix {
  float total = 0;

  // Experts come in the order of their indices.
  DEVICE void add(float share, T output) { total = fmaf(share, to_float(output), total); }

  // The residual is added to the rounded sum, as a separate node would do it.
  DEVICE T result(bool has_residual, T residual) const {
    return from_float<T>(has_residual ? rounded<T>(total) + to_float(residual) : total);
  }
};

// The same for two neighbouring outputs of 16 bits.
template <class T>
struct PairMix {
  Mix<T> even, odd;

  DEVICE void add(float share, u32 outputs) { even.add(share, T{u16(outputs)}), odd.add(share, T{u16(outputs >> 16)}); }

  DEVICE u32 result(bool has_residual, u32 residual) const {
    const u32 low = even.result(has_residual, T{u16(residual)}).bits;
    return low | u32(odd.result(has_residual, T{u16(residual >> 16)}).bits) << 16;
  }
};
