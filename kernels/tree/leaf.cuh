// The two units of the tree product: the width of a leaf, and the addition that joins two nodes.
#pragma once

#include "common/kernel.cuh"

constexpr int kLeaf = 32;

// Adds two pairs of bf16, rounding each half once. sm_80 has no such instruction, so this multiplies one by (1, 1).
DEVICE u32 add_pairs(u32 a, u32 b) { return fma_pair<bf16>(a, 0x3f803f80, b); }
