// Counts, each in one instruction.
#pragma once

#include "common/kernel.cuh"

// The bits that are set.
DEVICE int count_ones(u32 bits) { return __popc(bits); }

// The sum of a warp's numbers. All 32 lanes must ask.
DEVICE u32 warp_total(u32 value) { return __reduce_add_sync(~0u, value); }
