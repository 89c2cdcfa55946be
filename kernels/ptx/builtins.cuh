// Entry points, shared memory, and what threads do together. Warp-wide calls need all 32 lanes.
#pragma once

#define DEVICE __device__ __forceinline__

// The prefix keeps a kernel named `tanh` or `min` apart from the compiler's own functions.
#define NIBBLE_PREFIXED(name) nibble_##name
#define NIBBLE_SYMBOL(name) NIBBLE_PREFIXED(name)

// A kernel with the parameter CLUSTER runs in clusters of that many blocks.
#if defined(CLUSTER) && CLUSTER > 1
#define NIBBLE_CLUSTER __cluster_dims__(CLUSTER, 1, 1)
#else
#define NIBBLE_CLUSTER
#endif

#define NIBBLE_OFFSET(path) __INTADDR__(&((Params*)0)->path)

// The host reads the number from the CUBIN.
#define NIBBLE_SHARED_BYTES(bytes)            \
  extern "C" {                                \
  __device__ u32 nibble_shared_bytes = bytes; \
  }                                           \
  static_assert(true)

// The kernel's blocks wait for one another, so it is launched only when all of them can run at once.
#define NIBBLE_COOPERATIVE               \
  extern "C" {                           \
  __device__ u32 nibble_cooperative = 1; \
  }                                      \
  static_assert(true)

#define NIBBLE_KERNEL(threads, blocks)                    \
  NIBBLE_CHECK_ARGUMENTS                                  \
  extern "C" __global__ NIBBLE_CLUSTER __launch_bounds__( \
      threads, blocks) void NIBBLE_SYMBOL(NIBBLE_NAME)(const __grid_constant__ Params p)

// The block's shared memory, aligned to 1024 bytes.
DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// In a kernel that defines WORKERS, only that many threads from the first on count as the block, and others help them.
#ifdef WORKERS
DEVICE u32 block_threads() { return WORKERS; }
DEVICE void sync_block() { asm volatile("bar.sync 1, %0;" ::"n"(WORKERS) : "memory"); }
DEVICE void sync_all() { __syncthreads(); }
#else
DEVICE u32 block_threads() { return blockDim.x; }
DEVICE void sync_block() { __syncthreads(); }
#endif
DEVICE void sync_warp() { __syncwarp(); }

// V is a 32-bit or 64-bit number.
template <class V>
DEVICE V shuffle(V value, int lane) {
  return __shfl_sync(~0u, value, lane);
}
template <class V>
DEVICE V shuffle_xor(V value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

// The same as `shared_memory()`, but kept in a register. The assembler reads the other from a slow special register
// again and again. All lanes of the warp must ask.
DEVICE u8* pinned_shared_memory() {
  return static_cast<u8*>(__cvta_shared_to_generic(shuffle(shared_address(shared_memory()), 0)));
}

DEVICE u32 atomic_add(u32* counter, u32 amount) { return atomicAdd(counter, amount); }
// Counts from 0 to `last`, and then starts again.
DEVICE u32 atomic_cycle(u32* counter, u32 last) { return atomicInc(counter, last); }
DEVICE u32 atomic_exchange(u32* word, u32 value) { return atomicExch(word, value); }

// As `atomic_cycle`, releasing what the block wrote before its last barrier and acquiring what earlier arrivals
// released.
DEVICE u32 take_ticket(u32* counter, u32 last) {
  u32 earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(last) : "memory");
  return earlier;
}

// Makes the warp wait for the loads that `mixed` was computed from. The instruction behind the test does nothing.
DEVICE void await_loaded(u32 mixed) {
  asm volatile("{.reg .pred rare; setp.eq.u32 rare, %0, 0x9e3779b9; @rare nanosleep.u32 0;}" ::"r"(mixed) : "memory");
}

DEVICE void fence_system() { __threadfence_system(); }

// For a pointer to global memory that has itself been loaded. Otherwise the assembler allows for each lane's own local
// memory, takes what is read there as different in each, and gives up its uniform registers if a loop depends on that.
template <class V>
DEVICE V* in_global(V* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Hides where a value comes from, so that what follows from it is not hoisted out of a loop and held in registers.
DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
