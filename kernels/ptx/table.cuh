// Look-ups in a table in shared memory that holds every word once for each lane, so that they never meet in a bank.
#pragma once

#include "common/kernel.cuh"

struct TableEntry {
  Vector copies[kWarp / 4];
};

// The word whose index is byte kByte of `indices`. `table` is the shared address of this lane's copy of entry 0.
template <int kByte>
DEVICE u32 look_up(u32 table, u32 indices) {
  u32 word;
  asm("{.reg .u32 at; dp4a.u32.u32 at, %1, %2, %3; ld.shared.u32 %0, [at];}"
      : "=r"(word)
      : "r"(indices), "r"(u32(sizeof(TableEntry)) << 8 * kByte), "r"(table));
  return word;
}
