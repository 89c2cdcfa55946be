// The Hopper tree product, on tensor maps and `wgmma`. It gives the bits of gemm.cu.
//
// Blocks are persistent and take tiles of ROWS x COLUMNS in turn. One thread feeds a ring of STAGES, each two leaves
// deep. Each warpgroup before it owns 64 rows and always has one leaf in flight: once it has converted a leaf's sums it
// starts the next, and only then climbs the tree. While it converts, the tensor cores work for the other warpgroup.
// A_K_INNER and B_K_INNER say which axis of an operand is contiguous; `wgmma` reads both forms, so nothing is
// transposed.
#include "ptx/wgmma_shared.cuh"
#include "tree/output.cuh"
#include "tree/tree.cuh"

constexpr int kPanel = 64, kPanelBytes = kPanel * kPanel * 2;
constexpr int kAdders = ROWS / kPanel * kWarpgroup, kPairs = COLUMNS / 4;
// Two warpgroups need the registers of the feeding one, and only a whole warpgroup can give them up.
constexpr bool kExchange = kAdders > kWarpgroup;
constexpr int kThreads = kAdders + (kExchange ? kWarpgroup : kWarp);

struct Params {
  TensorMap a, b;  // [batches, outer, inner], in panels of 64 x 64
  Output out;
  Tree tree;
  int a_batch_step, b_batch_step;  // 1, or 0 where all batches share the operand
};

struct Stage {
  u8 a[ROWS / kPanel][kPanelBytes];
  u8 b[COLUMNS / kPanel][kPanelBytes];
};

struct Shared {
  Stage stages[STAGES];
  Vector nodes[SHARED_LEVELS * kPairs / 4 * kAdders];
  Barrier full[STAGES], empty[STAGES];
};

template <bool kKInner, int kPanels>
DEVICE void request(u8 (&panels)[kPanels][kPanelBytes], const TensorMap& map, Barrier* full, int first, int k,
                    int batch) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    const int index = first + panel * kPanel;
    copy_tile(panels[panel], map, full, lasting_policy(), kKInner ? k : index, kKInner ? index : k, batch);
  }
}

DEVICE void feed(const Params& p, Shared& shared) {
  prefetch_tensor_map(p.a);
  prefetch_tensor_map(p.b);
  await_previous();
  Slot<STAGES> slot;
  for (u32 tile = blockIdx.x; tile < u32(p.out.tiles); tile += gridDim.x) {
    const Corner corner = p.out.corner<ROWS, COLUMNS>(tile);
#pragma unroll 1
    for (int k = 0; k < p.tree.leaves * kLeaf; k += kPanel, slot.advance()) {
      Stage& stage = shared.stages[slot.index];
      Barrier* full = &shared.full[slot.index];
      barrier_await(&shared.empty[slot.index], slot.parity ^ 1);
      barrier_arrive_expecting(full, sizeof(Stage));
      request<A_K_INNER>(stage.a, p.a, full, corner.row, k, corner.batch * p.a_batch_step);
      request<B_K_INNER>(stage.b, p.b, full, corner.column, k, corner.batch * p.b_batch_step);
    }
  }
}

// A warpgroup's leaves, through all of the block's tiles.
struct Leaves {
  Shared& shared;
  u64 a, b;  // descriptors in the first stage
  int per_tile;
  bool last_tile;
  int leaf;  // the one in flight, counted in its tile
  Slot<STAGES> slot;
  float sums[2 * kPairs];

  DEVICE void start() {
    // How far 16 k move a descriptor: along its rows, or down 16 of them.
    constexpr int kStepA = A_K_INNER ? 2 : 128, kStepB = B_K_INNER ? 2 : 128;
    const u32 stage = slot.index * (sizeof(Stage) / 16), step = (leaf & 1) * 2;
    const u32 at_a = stage + step * kStepA, at_b = stage + step * kStepB;
    wgmma_fence();
    wgmma_shared<bf16, !A_K_INNER, !B_K_INNER>(sums, moved(a, at_a), moved(b, at_b), false);
    wgmma_shared<bf16, !A_K_INNER, !B_K_INNER>(sums, moved(a, at_a + kStepA), moved(b, at_b + kStepB), true);
    wgmma_commit();
  }

  template <bool kAdd>
  DEVICE void next(Node<kPairs>& node) {
    Barrier* empty = &shared.empty[slot.index];
    if (++leaf == per_tile) leaf = 0;
    const bool ends_stage = !(leaf & 1);
    if (ends_stage) {
      slot.advance();
      // After the block's last leaf, one more runs on whatever the stage holds, and is never read. That keeps `wgmma`
      // out of a branch.
      if (leaf || !last_tile) barrier_await(&shared.full[slot.index], slot.parity);
    }
    wgmma_await<0>();
    pin(sums);
    node.template take<kAdd>(sums);
    pin(node.pairs);
    start();
    if (ends_stage && threadIdx.x % kWarp == 0) barrier_arrive(empty);
  }

  // Only a descriptor's low word changes, and saying so saves the carry.
  static DEVICE u64 moved(u64 descriptor, u32 by) { return descriptor >> 32 << 32 | (u32(descriptor) + by); }
};

DEVICE void add_up(const Params& p, Shared& shared, int warp) {
  const u64 a = swizzled_matrix(shared.stages[0].a[warp / 4], A_K_INNER ? 16 : kPanelBytes);
  const u64 b = swizzled_matrix(shared.stages[0].b, B_K_INNER ? 16 : kPanelBytes);
  Leaves leaves{shared, a, b, p.tree.leaves};
  await_previous();
  barrier_await(&shared.full[0], 0);
  pin(leaves.sums);
  leaves.start();
#pragma unroll 1
  for (u32 tile = blockIdx.x; tile < u32(p.out.tiles); tile += gridDim.x) {
    leaves.last_tile = tile + gridDim.x >= u32(p.out.tiles);
    Node<kPairs> root;
    p.tree.sum<kAdders>(root, leaves, shared.nodes);
    const Corner corner = p.out.corner<ROWS, COLUMNS>(tile);
#pragma unroll
    for (int across = 0; across < COLUMNS / 32; ++across)
      p.out.store_fragments({corner.batch, corner.row + 16 * warp, corner.column + 32 * across},
                            root.pairs + 8 * across);
  }
  wgmma_await<0>();
  pin(leaves.sums);
}

NIBBLE_KERNEL(kThreads, kExchange ? 1 : 2) {
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  if (threadIdx.x < STAGES) {
    barrier_init(&shared.full[threadIdx.x], 1);
    barrier_init(&shared.empty[threadIdx.x], kAdders / kWarp);
    fence_async();
  }
  sync_block();
  release_next();

  if (warp >= kAdders / kWarp) {
    if constexpr (kExchange) shrink_registers<40>();
    if (warp == kAdders / kWarp && elect_one()) feed(p, shared);
  } else {
    if constexpr (kExchange) grow_registers<232>();
    add_up(p, shared, warp);
  }
}
