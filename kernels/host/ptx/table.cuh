// Host twin of ptx/table.cuh.
#pragma once

#include "common/kernel.cuh"

struct TableEntry {
  Vector copies[kWarp / 4];
};

template <int kByte>
DEVICE u32 look_up(u32 table, u32 indices) {
  const u8* first = shared_memory() + (table - shared_address(shared_memory()));
  return *reinterpret_cast<const u32*>(first + (indices >> 8 * kByte & 0xff) * sizeof(TableEntry));
}
