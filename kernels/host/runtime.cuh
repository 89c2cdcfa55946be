// What a kernel compiled for the host sees of the emulator. `abi.rs` in nibble-emulator is the other side.
#pragma once

#define DEVICE inline __attribute__((always_inline))

namespace host {

struct Dim3 {
  u32 x, y, z;
};

// Why a thread stops. Its operands and results are in its registers.
enum Stop : u32 {
  kSyncBlock = 1,
  kSyncWarp,
  kShuffle,
  kMmaF16,
  kMmaBf16,
  kLoadMatrices,
  kLoadMatricesTransposed,
};

struct Thread;

struct Runtime {
  void (*copy_async)(Thread*, void* to, const void* from, bool valid);
  void (*commit_copies)(Thread*);
  void (*await_copies)(Thread*, u32 pending);
  void (*barrier_init)(Thread*, void* barrier, u32 arrivals);
  void (*barrier_arrive)(Thread*, void* barrier, u32 bytes);
  void (*barrier_await)(Thread*, void* barrier, u32 parity, u32 line);
  void (*copy_bulk)(Thread*, void* to, const void* from, u32 bytes, void* barrier);
  void (*prefetch_bulk)(Thread*, const void* from, u32 bytes);
  float (*fma_to_odd)(float, float, float);
};

struct Block {
  Dim3 index, size, grid;
  u32 awaited_previous;
  u8* shared;
  const Runtime* runtime;
};

struct Thread {
  Dim3 index;
  u32* registers;
  Block* block;
  void (*suspend)(Thread*, u32 reason);
};

struct Entry {
  void (*run)(const void* params);
  u32 params_size, params_alignment, threads;
};

// Each thread's stack is aligned to its size and ends with the thread's record, so no thread-local is needed. The
// records are staggered, or those of a warp would share one set of the CPU's cache.
DEVICE Thread* thread() {
  constexpr u64 kStack = 1 << 18, kStagger = 128;
  u64 stack;
  asm("mov %%rsp, %0" : "=r"(stack));
  return reinterpret_cast<Thread*>((stack | (kStack - 1)) + 1 - (stack / kStack % 32 + 1) * kStagger);
}

DEVICE const Runtime& runtime() { return *thread()->block->runtime; }

// The words through which this lane takes part in a warp-wide instruction.
struct Registers {
  u32* first = thread()->registers;
  DEVICE u32& operator[](int index) const { return first[32 * index]; }
};

// Returns when the other threads have come too and the instruction is done.
DEVICE void stop(Stop reason, u32 line) { thread()->suspend(thread(), reason | line << 8); }

}  // namespace host
