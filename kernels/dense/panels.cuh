// A ring of STAGES that tensor maps fill with both 16-bit operands of a product, 64 k at a time (sm_90a).
//
// Parameters: ROWS and COLUMNS, a block's tile. A_K_INNER and B_K_INNER say which axis of an operand is contiguous;
// `wgmma` reads both forms, so nothing is transposed. Each warpgroup but the last owns 64 rows. One thread feeds.
#pragma once

#include "dense/result.cuh"
#include "ptx/wgmma_shared.cuh"

constexpr int kPanel = 64, kPanelBytes = kPanel * kPanel * 2;
constexpr int kAdders = ROWS / kPanel * kWarpgroup;
// Two warpgroups need the registers of the feeding one, and only a whole warpgroup can give them up.
constexpr bool kExchange = kAdders > kWarpgroup;
constexpr int kThreads = kAdders + (kExchange ? kWarpgroup : kWarp);
// How far 16 k move a descriptor: along its rows, or down 16 of them.
constexpr int kStepA = A_K_INNER ? 2 : 128, kStepB = B_K_INNER ? 2 : 128;

struct Maps {
  TensorMap a, b;  // [batches, outer, inner], in panels of at most 64 x 64
};

struct Feed {
  int a_batch_step, b_batch_step;  // 1, or 0 where all batches share the operand
  int k;
  int stage_bytes;  // an operand that is smaller than a panel leaves junk, which reaches no stored sum
};

struct Stage {
  u8 a[ROWS / kPanel][kPanelBytes];
  u8 b[COLUMNS / kPanel][kPanelBytes];
};

// Only a descriptor's low word changes, and saying so saves the carry.
DEVICE u64 moved(u64 descriptor, u32 by) { return descriptor >> 32 << 32 | (u32(descriptor) + by); }

struct Ring {
  Stage stages[STAGES];
  Barrier full[STAGES], empty[STAGES];

  // Descriptors in the first stage.
  DEVICE u64 a_of(int warp) const { return swizzled_matrix(stages[0].a[warp / 4], A_K_INNER ? 16 : kPanelBytes); }
  DEVICE u64 b() const { return swizzled_matrix(stages[0].b, B_K_INNER ? 16 : kPanelBytes); }

  // The whole kernel: one thread feeds the block's tiles, and each adding warp calls `add_up(warp)`.
  template <class V, class AddUp>
  DEVICE void run(const Maps& maps, const Feed& feed, const Result<V>& out, AddUp add_up) {
    const int warp = shuffle(int(threadIdx.x) / kWarp, 0);
    if (threadIdx.x < STAGES) {
      barrier_init(&full[threadIdx.x], 1);
      barrier_init(&empty[threadIdx.x], kAdders / kWarp);
      fence_async();
    }
    sync_block();
    release_next();
    if (warp >= kAdders / kWarp) {
      if constexpr (kExchange) shrink_registers<40>();
      if (warp == kAdders / kWarp && elect_one()) fill(maps, feed, out);
    } else {
      if constexpr (kExchange) grow_registers<232>();
      await_previous();
      add_up(warp);
    }
  }

 private:
  template <bool kKInner, int kPanels>
  static DEVICE void request(u8 (&panels)[kPanels][kPanelBytes], const TensorMap& map, Barrier* full, int first, int k,
                             int batch) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int index = first + panel * kPanel;
      copy_tile(panels[panel], map, full, lasting_policy(), kKInner ? k : index, kKInner ? index : k, batch);
    }
  }

  template <class V>
  DEVICE void fill(const Maps& maps, const Feed& feed, const Result<V>& out) {
    prefetch_tensor_map(maps.a);
    prefetch_tensor_map(maps.b);
    await_previous();
    Slot<STAGES> slot;
    for (u32 tile = blockIdx.x; tile < u32(out.tiles); tile += gridDim.x) {
      const Corner corner = out.template corner<ROWS, COLUMNS>(tile);
#pragma unroll 1
      for (int k = 0; k < feed.k; k += kPanel, slot.advance()) {
        Stage& stage = stages[slot.index];
        Barrier* filled = &full[slot.index];
        barrier_await(&empty[slot.index], slot.parity ^ 1);
        barrier_arrive_expecting(filled, feed.stage_bytes);
        request<A_K_INNER>(stage.a, maps.a, filled, corner.row, k, corner.batch * feed.a_batch_step);
        request<B_K_INNER>(stage.b, maps.b, filled, corner.column, k, corner.batch * feed.b_batch_step);
      }
    }
  }
};
