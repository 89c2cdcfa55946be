// Hopper's warpgroup matrix instructions and tensor-map copies (sm_90a). They have no host twins.
#pragma once

#include "common/slot.cuh"
#include "ptx/bulk.cuh"
#include "ptx/registers.cuh"

constexpr int kWarpgroup = 128;

struct alignas(64) TensorMap {
  u8 opaque[128];
};

DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Copies the tile that starts at the given coordinates, innermost first. `to` is aligned to 1024 bytes if the map
// swizzles, and to 128 if not.
DEVICE void copy_tile(void* to, const TensorMap& map, Barrier* barrier, u64 policy, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;"
      :
      : "r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "l"(policy)
      : "memory");
}

// The same, to the same place and barrier in each block of the cluster whose bit is set in `blocks`.
DEVICE void broadcast_tile(void* to, const TensorMap& map, Barrier* barrier, u16 blocks, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;"
      :
      : "r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "h"(blocks)
      : "memory");
}

// Arrives at the barrier in the same place in another block of the cluster, or in this one.
DEVICE void barrier_arrive_in(Barrier* barrier, int rank) {
  asm volatile("{.reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at];}"
               :
               : "r"(shared_address(barrier)), "r"(rank)
               : "memory");
}

// Stores a word in the same place in another block of the cluster, or in this one. Its bytes land on that block's
// barrier.
DEVICE void store_in(float* to, float value, Barrier* barrier, int rank) {
  asm volatile(
      "{.reg .b32 at, barrier; mapa.shared::cluster.u32 at, %0, %3; mapa.shared::cluster.u32 barrier, %2, %3;"
      " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [at], %1, [barrier];}"
      :
      : "r"(shared_address(to)), "r"(bits_of(value)), "r"(shared_address(barrier)), "r"(rank)
      : "memory");
}

// Every thread of the cluster that has not ended meets here.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Barriers 1 to 15, for a part of the block. `threads` counts those that wait and those that only arrive.
DEVICE void named_sync(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
DEVICE void named_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Describes a matrix in shared memory whose rows are 128 swizzled bytes, in groups of 8 rows that are 1024 bytes apart.
// `panel_bytes` is the distance to the next 64 columns; only a transposed operand uses it.
// Adding n to a descriptor moves it by 16 n bytes.
DEVICE u64 swizzled_matrix(const void* start, u32 panel_bytes = 16) {
  return u64(shared_address(start) >> 4 & 0x3fff) | u64(panel_bytes >> 4) << 16 | u64(1024 >> 4) << 32 | u64(1) << 62;
}

// Orders earlier register writes before the next wgmma.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
DEVICE void wgmma_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving the work on these registers across a fence or a wait.
template <int kCount>
DEVICE void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int kCount>
DEVICE void pin(u32 (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// clang-format off
#define NIBBLE_SUMS_4(at) "+f"(c[at]), "+f"(c[at + 1]), "+f"(c[at + 2]), "+f"(c[at + 3])
#define NIBBLE_SUMS_8(at) "+f"(c[at]), "+f"(c[at + 1]), "+f"(c[at + 2]), "+f"(c[at + 3]), \
                          "+f"(c[at + 4]), "+f"(c[at + 5]), "+f"(c[at + 6]), "+f"(c[at + 7])
#define NIBBLE_SUMS_16(at) NIBBLE_SUMS_8(at), NIBBLE_SUMS_8(at + 8)
#define NIBBLE_SUMS_32(at) NIBBLE_SUMS_16(at), NIBBLE_SUMS_16(at + 16)
#define NIBBLE_SUMS_48(at) NIBBLE_SUMS_32(at), NIBBLE_SUMS_16(at + 32)
#define NIBBLE_SUMS_64(at) NIBBLE_SUMS_32(at), NIBBLE_SUMS_32(at + 32)
#define NIBBLE_SUMS_88(at) NIBBLE_SUMS_64(at), NIBBLE_SUMS_16(at + 64), NIBBLE_SUMS_8(at + 80)
#define NIBBLE_SUMS_80(at) NIBBLE_SUMS_64(at), NIBBLE_SUMS_16(at + 64)
#define NIBBLE_SUMS_96(at) NIBBLE_SUMS_64(at), NIBBLE_SUMS_32(at + 64)
#define NIBBLE_SUMS_128(at) NIBBLE_SUMS_64(at), NIBBLE_SUMS_64(at + 64)
#define NIBBLE_TEN(d) "%" #d "0, %" #d "1, %" #d "2, %" #d "3, %" #d "4, %" #d "5, %" #d "6, %" #d "7, %" #d "8, %" #d "9, "
#define NIBBLE_LIST_4 "%0, %1, %2, %3"
#define NIBBLE_LIST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NIBBLE_LIST_16 NIBBLE_TEN() "%10, %11, %12, %13, %14, %15"
#define NIBBLE_LIST_32 NIBBLE_TEN() NIBBLE_TEN(1) NIBBLE_TEN(2) "%30, %31"
#define NIBBLE_LIST_48 NIBBLE_TEN() NIBBLE_TEN(1) NIBBLE_TEN(2) NIBBLE_TEN(3) "%40, %41, %42, %43, %44, %45, %46, %47"
#define NIBBLE_SIXTY NIBBLE_TEN() NIBBLE_TEN(1) NIBBLE_TEN(2) NIBBLE_TEN(3) NIBBLE_TEN(4) NIBBLE_TEN(5)
#define NIBBLE_LIST_64 NIBBLE_SIXTY "%60, %61, %62, %63"
#define NIBBLE_LIST_80 NIBBLE_SIXTY NIBBLE_TEN(6) "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NIBBLE_LIST_88 NIBBLE_SIXTY NIBBLE_TEN(6) NIBBLE_TEN(7) "%80, %81, %82, %83, %84, %85, %86, %87"
#define NIBBLE_NINETY NIBBLE_SIXTY NIBBLE_TEN(6) NIBBLE_TEN(7) NIBBLE_TEN(8)
#define NIBBLE_LIST_96 NIBBLE_NINETY "%90, %91, %92, %93, %94, %95"
#define NIBBLE_LIST_128 NIBBLE_NINETY NIBBLE_TEN(9) NIBBLE_TEN(10) NIBBLE_TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127"

// `keep` names the operand that says whether to accumulate, and `rest` is the instruction's text after its sums.
#define NIBBLE_WGMMA_TYPED(type, n, sums, keep, rest, ...)                                              \
  asm volatile("{.reg .pred keep; setp.ne.b32 keep, %" #keep ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
               "k16.f32." type "." type " {" NIBBLE_LIST_##sums "}, " rest ";}"                         \
               : NIBBLE_SUMS_##sums(0) : "r"(int(accumulate)), __VA_ARGS__)
#define NIBBLE_WGMMA(n, sums, rest, ...)                                                                \
  if constexpr (kSums == sums && kSame<T, f16>) NIBBLE_WGMMA_TYPED("f16", n, sums, sums, rest, __VA_ARGS__); \
  if constexpr (kSums == sums && kSame<T, bf16>) NIBBLE_WGMMA_TYPED("bf16", n, sums, sums, rest, __VA_ARGS__)

// c (64 x 2 kSums) = a (64 x 16) * b, plus c if `accumulate`. Each warp has 16 rows of a and c, as in ptx/mma.cuh.
// The rows of b in shared memory run along k, or across it if kTransposed.
template <class T, bool kTransposed = false, int kSums>
DEVICE void wgmma(float (&c)[kSums], const u32 (&a)[4], u64 b, bool accumulate) {
#define NIBBLE_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kTransposed))
  static_assert(kSums == 4 || kSums == 8 || kSums == 16 || kSums == 32 || kSums == 48 || kSums == 64 || kSums == 80 || kSums == 88 || kSums == 96 || kSums == 128, "no such shape is spelled out");
  NIBBLE_WGMMA(8, 4, "{%5, %6, %7, %8}, %9, keep, 1, 1, %10", NIBBLE_INPUTS);
  NIBBLE_WGMMA(16, 8, "{%9, %10, %11, %12}, %13, keep, 1, 1, %14", NIBBLE_INPUTS);
  NIBBLE_WGMMA(32, 16, "{%17, %18, %19, %20}, %21, keep, 1, 1, %22", NIBBLE_INPUTS);
  NIBBLE_WGMMA(64, 32, "{%33, %34, %35, %36}, %37, keep, 1, 1, %38", NIBBLE_INPUTS);
  NIBBLE_WGMMA(96, 48, "{%49, %50, %51, %52}, %53, keep, 1, 1, %54", NIBBLE_INPUTS);
  NIBBLE_WGMMA(128, 64, "{%65, %66, %67, %68}, %69, keep, 1, 1, %70", NIBBLE_INPUTS);
  NIBBLE_WGMMA(160, 80, "{%81, %82, %83, %84}, %85, keep, 1, 1, %86", NIBBLE_INPUTS);
  NIBBLE_WGMMA(176, 88, "{%89, %90, %91, %92}, %93, keep, 1, 1, %94", NIBBLE_INPUTS);
  NIBBLE_WGMMA(192, 96, "{%97, %98, %99, %100}, %101, keep, 1, 1, %102", NIBBLE_INPUTS);
  NIBBLE_WGMMA(256, 128, "{%129, %130, %131, %132}, %133, keep, 1, 1, %134", NIBBLE_INPUTS);
#undef NIBBLE_INPUTS
}
// clang-format on

// One of the barrier's counted arrivals, which comes when this thread's earlier `copy_async` have all landed.
DEVICE void barrier_arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}
