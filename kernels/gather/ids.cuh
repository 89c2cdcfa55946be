// The rule for ids that every gather shares.
#pragma once

#include "common/fault.cuh"

// The row that an id names; negative ids count from the end. An id out of range raises a fault and gives -1.
DEVICE i64 checked_row(i64 id, i64 rows, const Checker& checker) {
  if (id >= -rows && id < rows) return id < 0 ? id + rows : id;
  checker.raise(id, rows);
  return -1;
}
