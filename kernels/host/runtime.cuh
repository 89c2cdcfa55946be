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
  kMmaI8,
  kLoadMatrices,
  kLoadMatricesTransposed,
  kSyncWorkers,
  kPoll,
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
  float (*fma_to_odd)(float, float, float);
};

struct Block {
  Dim3 index, size, grid;
  u32 awaited_previous;
  u32 workers;    // the threads that meet at `kSyncWorkers`
  u32 timed_out;  // no block can go on unless a poll gives up
  u8* shared;
  const Runtime* runtime;
};

struct Thread {
  Dim3 index;
  u32* registers;
  Block* block;
  const void* suspend;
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
  // Claiming no alignment spares the check of each access.
  typedef u32 Word __attribute__((aligned(1)));
  Word* first = thread()->registers;
  DEVICE Word& operator[](int index) const { return first[32 * index]; }
};

// Goes on when the other threads have come too and the instruction is done. It jumps to `suspend`, which jumps back:
// a call that is open during a switch of fibers would make the CPU mispredict two returns.
DEVICE void stop(Stop reason, u32 line) {
  Thread* self = thread();
  u32 both = reason | line << 8;
  const void* target = self->suspend;
  asm volatile(
      "lea -128(%%rsp), %%rsp; push %%rbp; push %%rbx; mov %%rsp, %%rcx; and $-16, %%rsp; push $0;"
      "lea 1f(%%rip), %%rdx; jmp *%%rax;"
      "1: pop %%rbx; pop %%rbp; lea 128(%%rsp), %%rsp"
      : "+D"(self), "+S"(both), "+a"(target)
      :
      : "memory", "cc", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
        "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
}

}  // namespace host
