// Host twin of ptx/builtins.cuh.
#pragma once

#include "host/runtime.cuh"

#define threadIdx (host::thread()->index)
#define blockIdx (host::thread()->block->index)
#define blockDim (host::thread()->block->size)
#define gridDim (host::thread()->block->grid)

#define NIBBLE_OFFSET(path) __builtin_offsetof(Params, path)

#define NIBBLE_SHARED_BYTES(bytes) \
  extern "C" __attribute__((visibility("default"))) const u32 nibble_shared_bytes = bytes

#define NIBBLE_COOPERATIVE extern "C" __attribute__((visibility("default"))) const u32 nibble_cooperative = 1

#define NIBBLE_KERNEL(threads, blocks)                                                     \
  NIBBLE_CHECK_ARGUMENTS                                                                   \
  static void nibble_body(const Params& p);                                                \
  static void nibble_run(const void* p) { nibble_body(*static_cast<const Params*>(p)); }   \
  extern "C" __attribute__((visibility("default")))                                        \
  const host::Entry nibble_entry = {nibble_run, sizeof(Params), alignof(Params), threads}; \
  static void nibble_body(const Params& p)

DEVICE u8* shared_memory() { return host::thread()->block->shared; }

DEVICE u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - shared_memory() + 1024; }

#ifdef WORKERS
DEVICE u32 block_threads() { return WORKERS; }
DEVICE void sync_block(u32 line = __builtin_LINE()) {
  host::thread()->block->workers = WORKERS;
  host::stop(host::kSyncWorkers, line);
}
DEVICE void sync_all(u32 line = __builtin_LINE()) { host::stop(host::kSyncBlock, line); }
#else
DEVICE u32 block_threads() { return blockDim.x; }
DEVICE void sync_block(u32 line = __builtin_LINE()) { host::stop(host::kSyncBlock, line); }
#endif
DEVICE void sync_warp(u32 line = __builtin_LINE()) { host::stop(host::kSyncWarp, line); }

template <class V>
DEVICE V shuffle(V value, int lane, u32 line = __builtin_LINE()) {
  static_assert(sizeof(V) == 4 || sizeof(V) == 8, "a shuffle moves 32 or 64 bits");
  u32 words[2] = {};
  __builtin_memcpy(words, &value, sizeof(V));
  const host::Registers r;
  r[0] = words[0], r[1] = words[1], r[2] = lane;
  host::stop(host::kShuffle, line);
  words[0] = r[0], words[1] = r[1];
  __builtin_memcpy(&value, words, sizeof(V));
  return value;
}
template <class V>
DEVICE V shuffle_xor(V value, int distance, u32 line = __builtin_LINE()) {
  return shuffle(value, threadIdx.x ^ distance, line);
}

DEVICE u8* pinned_shared_memory() { return shared_memory(); }

DEVICE u32 atomic_add(u32* counter, u32 amount) { return __atomic_fetch_add(counter, amount, __ATOMIC_SEQ_CST); }
DEVICE u32 atomic_cycle(u32* counter, u32 last) {
  u32 seen = __atomic_load_n(counter, __ATOMIC_SEQ_CST);
  while (!__atomic_compare_exchange_n(counter, &seen, seen < last ? seen + 1 : 0, true, __ATOMIC_SEQ_CST,
                                      __ATOMIC_SEQ_CST)) {
  }
  return seen;
}
DEVICE u32 atomic_exchange(u32* word, u32 value) { return __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST); }
DEVICE u32 take_ticket(u32* counter, u32 last) { return atomic_cycle(counter, last); }

DEVICE void await_loaded(u32) {}

DEVICE void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

template <class V>
DEVICE V* in_global(V* pointer) {
  return pointer;
}
DEVICE int opaque(int value) { return value; }
