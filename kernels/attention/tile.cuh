// A tile of keys or values in shared memory, for the kernels on `mma.sync`.
//
// It is eight runs of consecutive rows, each of which can arrive as one bulk copy. The runs are offset against each
// other, and a matrix takes one row of each, so its rows fall into different banks. Hence keys enter a sum in the order
// of their places: place 8 i + r holds row i of run r.
#pragma once

#include "attention/softmax.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"

constexpr int kHeadChunks = kHead / 8, kHeadSteps = (kHead + 15) / 16, kKeySteps = kKeys / 16;
constexpr int kRuns = 8, kRunRows = kKeys / kRuns;

DEVICE constexpr int key_at(int place) { return place % kRuns * kRunRows + place / kRuns; }

// A head that ends inside a step repeats its last chunk there. Queries are zero in that place.
DEVICE int chunk_at(int step, int half) {
  return kHead % 16 ? smaller(2 * step + half, kHeadChunks - 1) : 2 * step + half;
}

struct Tile {
  struct Run {
    Vector rows[kRunRows][kHeadChunks], offset;
  } runs[kRuns];

  // The row at place 8 i + `run`.
  DEVICE const Vector* row(int i, int run) const { return runs[run].rows[i]; }

  // Starts copying a tile of which `rows` rows hold something. The others become zeros.
  template <int kThreads>
  DEVICE void request(const T* from, int rows) {
    constexpr int kRunChunks = kRunRows * kHeadChunks;
#pragma unroll
    for (int first = 0; first < kKeys * kHeadChunks; first += kThreads) {
      const int at = first + threadIdx.x;
      const int run = kRunChunks % kThreads ? at / kRunChunks : first / kRunChunks;
      const bool valid = at < rows * kHeadChunks;
      if (first + kThreads <= kKeys * kHeadChunks || run < kRuns)
        copy_async(reinterpret_cast<Vector*>(this) + at + run, from + (valid ? at * 8 : 0), valid);
    }
  }
};
