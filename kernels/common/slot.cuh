// A position in a ring of stages, with the parity of its barriers' current phase.
#pragma once

#include "common/kernel.cuh"

template <int kStages>
struct Slot {
  int index = 0;
  u32 parity = 0;

  DEVICE void advance() {
    if (++index == kStages) index = 0, parity ^= 1;
  }

  // `stages` is at most kStages.
  DEVICE Slot after(int stages) const {
    const bool wraps = index + stages >= kStages;
    return {index + stages - (wraps ? kStages : 0), parity ^ wraps};
  }
};
