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
