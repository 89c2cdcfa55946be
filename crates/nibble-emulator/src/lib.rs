//! A Device that runs the kernel sources on the CPU.
