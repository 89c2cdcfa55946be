// Programmatic dependent launch. Before sm_90, and in a launch without overlap, both calls do nothing.
#pragma once

// Lets the next launch start, once every block of this one has called it or ended.
DEVICE void release_next() {
#if NIBBLE_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the launch ahead has ended and its writes are visible.
DEVICE void await_previous() {
#if NIBBLE_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The multiprocessor's clock, in cycles.
DEVICE u32 clock_now() {
  u32 now;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(now));
  return now;
}

// Keeps a block that has no work on its multiprocessor until the next launch has been placed. If it left at once, two
// blocks of that launch could take its place while a busy multiprocessor got none, and so on down the whole chain.
DEVICE void hold_place(u32 started) {
#if NIBBLE_ARCH >= 90 && defined(LINGER)
  while (clock_now() - started < LINGER) asm volatile("nanosleep.u32 200;");
#endif
}
