// Multimodal rotation, in which each angle follows one of three rows of positions.
#pragma once

#include "common/kernel.cuh"

// The row that an angle follows. `sizes` says how many follow each.
template <class I>
DEVICE int section_of(const I (&sizes)[3], bool interleaved, I angle) {
  if (!interleaved) return (angle >= sizes[0]) + (angle >= sizes[0] + sizes[1]);
  const int turn = angle % 3;
  return angle < 3 * (turn == 1 ? sizes[1] : sizes[2]) ? turn : 0;
}
