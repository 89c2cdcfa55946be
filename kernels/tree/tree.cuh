// The order in which the tree product adds. A leaf is the fp32 sum over 32 consecutive k, rounded to bf16. A run of n
// leaves is the bf16 sum of its first n / 2 (rounded down) and the rest.
//
// Halving so to a fixed depth gives a perfect binary tree, at whose bottom some places are empty. So the shape of the
// code does not depend on K: the lowest REGISTER_LEVELS are unrolled into registers, and a binary counter walks the
// others. The first SHARED_LEVELS of those wait in shared memory, and the rarely touched rest in global memory.
#pragma once

#include "tree/leaf.cuh"

// A thread's part of one node of the tree, as pairs of bf16.
template <int kPairs>
struct Node {
  u32 pairs[kPairs];

  // Becomes the leaf with these sums, or adds it.
  template <bool kAdd>
  DEVICE void take(const float (&sums)[2 * kPairs]) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const u32 leaf = pack_pair<bf16>(sums[2 * i], sums[2 * i + 1]);
      pairs[i] = kAdd ? add_pairs(pairs[i], leaf) : leaf;
    }
  }
};

// Sums the next `count` leaves, at most 2^kLevels. `leaves.next<kAdd>(node)` makes `node` take one.
template <int kLevels, int kPairs, class Leaves>
DEVICE void sum_in_registers(Node<kPairs>& node, Leaves& leaves, int count) {
  if constexpr (kLevels == 1) {
    if (count == 2) {
      leaves.template next<false>(node);
    } else {
      node = {};
    }
    if (count > 0) leaves.template next<true>(node);
  } else {
    Node<kPairs> right;
    sum_in_registers<kLevels - 1>(node, leaves, count >> 1);
    sum_in_registers<kLevels - 1>(right, leaves, (count + 1) >> 1);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) node.pairs[i] = add_pairs(node.pairs[i], right.pairs[i]);
  }
}

struct Tree {
  Vector* spill;  // [blocks, high_levels - SHARED_LEVELS, vectors of a node, threads], or null if that is empty
  int leaves;
  int high_levels;  // those above the registers

  // Called by the first kAdders threads of a block. `shared` is [SHARED_LEVELS, vectors of a node, threads].
  template <int kAdders, int kPairs, class Leaves>
  DEVICE void sum(Node<kPairs>& node, Leaves& source, Vector* shared) const {
    constexpr int kVectors = kPairs / 4;
    const auto waiting = [&](int level) {
      const i64 spilled = i64(blockIdx.x) * (high_levels - SHARED_LEVELS) + level - SHARED_LEVELS;
      return (level < SHARED_LEVELS ? shared + level * kVectors * kAdders : spill + spilled * kVectors * kAdders) +
             threadIdx.x;
    };
#pragma unroll 1
    for (int path = 0;; ++path) {
      int count = leaves, level = high_levels;
#pragma unroll 1
      for (; level > 0; --level) count = (count + (path >> (level - 1) & 1)) >> 1;
      sum_in_registers<REGISTER_LEVELS>(node, source, count);

      // Each right turn at the end of the path completes a node.
#pragma unroll 1
      for (; path >> level & 1; ++level) {
        const Vector* left = waiting(level);
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          const Vector vector = left[v * kAdders];
#pragma unroll
          for (int i = 0; i < 4; ++i) node.pairs[4 * v + i] = add_pairs(vector.word[i], node.pairs[4 * v + i]);
        }
      }
      if (level == high_levels) return;
      Vector* left = waiting(level);
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        left[v * kAdders] = {{node.pairs[4 * v], node.pairs[4 * v + 1], node.pairs[4 * v + 2], node.pairs[4 * v + 3]}};
    }
  }
};
