// Stages operands of any size and stride in shared memory. Parameter: ELEMENT, their type.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/mma.cuh"

using T = ELEMENT;

constexpr int kThreads = 128;
constexpr int kVector = 16 / sizeof(T);
constexpr int kDepth = 8 * kVector;  // how much of K a stage holds

// A matrix of `size` rows of A or columns of B, by K.
struct Operand {
  const T* data;
  i64 size, stride, k_stride;
};

// kSize rows of A or columns of B, by kDepth steps of K.
template <bool kKInner, int kSize>
struct alignas(16) Tile {
  static constexpr int kLines = kKInner ? kSize : kDepth, kLineVectors = (kKInner ? kDepth : kSize) / kVector;

  T elements[kLines][(kLineVectors + 1) * kVector];  // the padding spreads a column over all banks

  DEVICE const T& at(int index, int k) const { return kKInner ? elements[index][k] : elements[k][index]; }

  // Starts to load the tile at (first, first_k). What lies beyond the operand becomes zero.
  DEVICE void fetch(const Operand& from, i64 first, i64 first_k, i64 k) {
    const T* corner = from.data + first * from.stride + first_k * from.k_stride;
    const i64 lines = kKInner ? from.size - first : k - first_k, line_stride = kKInner ? from.stride : from.k_stride;
    const i64 width = kKInner ? k - first_k : from.size - first, step = kKInner ? from.k_stride : from.stride;
    for (int index = threadIdx.x; index < kLines * kLineVectors; index += kThreads) {
      const int line = index / kLineVectors, column = index % kLineVectors * kVector;
      const T* source = corner + line * line_stride + column * step;
      T* target = &elements[line][column];
      if (line >= lines || column >= width) {
        *reinterpret_cast<Vector*>(target) = Vector{};
      } else if (step == 1 && column + kVector <= width && reinterpret_cast<u64>(source) % 16 == 0) {
        copy_async(target, source);
      } else {
#pragma unroll
        for (int i = 0; i < kVector; ++i) target[i] = column + i < width ? source[i * step] : T{};
      }
    }
  }

  // Four 8 x 8 matrices: m[i] starts at index + 8 (i % 2) and k + 8 (i / 2).
  DEVICE void load_fragment(u32 (&m)[4], int index, int k) const {
    const int lane = threadIdx.x % kWarp;
    index += lane / 8 % 2 * 8;
    k += lane / 16 * 8;
    if (kKInner) {
      load_matrices(m, &at(index + lane % 8, k));
    } else {
      load_matrices_transposed(m, &at(index, k + lane % 8));
    }
  }
};
