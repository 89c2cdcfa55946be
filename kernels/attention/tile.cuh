// A tile of keys or values in shared memory, for the kernels on `mma.sync`.
#pragma once

#include "attention/softmax.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"

constexpr int kHeadSteps = (kHead + 15) / 16, kKeySteps = kKeys / 16;

// One head's vector, zero-padded to whole steps. The odd length keeps the rows of a matrix in different banks.
struct Row {
  Vector chunks[2 * kHeadSteps + 1];
};

struct Tile {
  Row rows[kKeys];

  // Starts copying tile `index` of one head's cache. Rows from `length` on may hold anything, so they become zeros.
  template <int kThreads>
  DEVICE void request(const T* cache, int index, int length) {
    constexpr int kChunks = 2 * kHeadSteps;
    const T* first = cache + i64(index) * kKeys * kHead;
    const int left = length - index * kKeys;
#pragma unroll
    for (int at = 0; at < kKeys * kChunks; at += kThreads) {
      const int row = kThreads % kChunks ? (at + threadIdx.x) / kChunks : at / kChunks + threadIdx.x / kChunks;
      const int chunk = (kThreads % kChunks ? at + threadIdx.x : threadIdx.x) % kChunks;
      const bool valid = row < left && chunk < kHead / 8;
      if (at + kThreads <= kKeys * kChunks || row < kKeys)
        copy_async(&rows[row].chunks[chunk], valid ? first + row * kHead + chunk * 8 : cache, valid);
    }
  }
};
