// Host twin of ptx/dependency.cuh. Launches never overlap here; the emulator checks that every block waits.
#pragma once

DEVICE void release_next() {}
DEVICE void await_previous() { host::thread()->block->awaited_previous = 1; }
// Slower than real time on any CPU.
DEVICE u32 nanoseconds() { return __builtin_ia32_rdtsc() / 8; }
DEVICE void hold_place(u32) {}
template <class Params>
DEVICE void preload(const Params&) {}
