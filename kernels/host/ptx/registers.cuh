// Host twin of ptx/registers.cuh.
#pragma once

template <int>
DEVICE void shrink_registers() {}
template <int>
DEVICE void grow_registers() {}
