// The ring of a Hopper tiled matmul, and the loop in which its consumer warps multiply what arrives. They expand
// weights in registers, as the A operand, while their previous batch of wgmma runs.
#pragma once

#include "linear/layout.cuh"
#include "ptx/wgmma.cuh"

#ifndef STAGED_OUTPUT
#define STAGED_OUTPUT 0
#endif

// A stage is a unit; or half of one where too few whole ones would fit, which is with dense weights or beside an output
// tile. Dense weights come in halves too, and quantised ones whole, with the unit's first stage.
constexpr int kUnitStages = kDense || STAGED_OUTPUT ? 2 : 1, kWeightStages = kDense ? 1 : kUnitStages;
constexpr int kStageBytes = kUnitBytes * kWeightStages / kUnitStages;
// A panel is 64 inputs of every token, in the swizzled rows of 128 bytes that wgmma reads.
constexpr int kPanelInputs = 64, kPanelSteps = 4;
constexpr int kStagePanels = kUnitInputs / kPanelInputs / kUnitStages, kStageSteps = kUnitSteps / kUnitStages;

template <int kStages, int kTokens, int kBlockTiles>
struct WgmmaRing {
  static_assert(kStages % kWeightStages == 0);
  static constexpr int kPanelBytes = kTokens * kPanelInputs * 2;

  u8 x[kStages][kStagePanels][kPanelBytes];
  u8 weights[kStages / kWeightStages][kBlockTiles][kStageBytes];
  Barrier full[kStages], empty[kStages];

  // Sums `count` units from zero, for the first 2 kSums tokens. `release(barrier)` tells the producers that this warp
  // is done with a stage. With kCopiedByThreads, x came by `copy_async`, which wgmma sees only behind a fence.
  //
  // A batch reads its fragments until the wait after the next one. Nothing may be loaded into them before that, which
  // ci/check_wgmma.py checks in the machine code. The assembler reserves the fragments that are in flight from one unit
  // to the next for the whole kernel. So of several such loops in a kernel, all but one need kDrains, which leaves
  // none.
  template <int kBatchSteps, bool kCopiedByThreads, bool kDrains, int kWarpTiles, int kSums, class Release>
  DEVICE void multiply(float (&sums)[kWarpTiles][kSums], Slot<kStages>& slot, int count, int warp, int lane,
                       Release release) {
    static_assert(kUnitSteps / kBatchSteps % 2 == 0, "a unit ends in the second of the two fragment buffers");
    u32 a[2][kBatchSteps][kWarpTiles][4];
    int previous = 0;
#pragma unroll 1
    for (int unit = 0; unit < count; ++unit) {
      LaneWeights own[kWarpTiles];
#pragma unroll
      for (int first = 0; first < kUnitSteps; first += kBatchSteps) {
        const int in_stage = first % kStageSteps;
        auto& fragments = a[first / kBatchSteps % 2];
        if (in_stage == 0) barrier_await(&full[slot.index], slot.parity);
        if (in_stage == 0 && kCopiedByThreads) fence_async();
#pragma unroll
        for (int r = 0; r < kWarpTiles; ++r) {
          const u8* from = weights[slot.index / kWeightStages][warp * kWarpTiles + r];
          if (!kDense && first == 0) own[r].load(from, lane);
#pragma unroll
          for (int i = 0; i < kBatchSteps; ++i) {
            if constexpr (kDense)
              own[r].codes[first + i] = reinterpret_cast<const Vector*>(from)[(in_stage + i) * kWarp + lane];
            own[r].expand(fragments[i][r], first + i);
            pin(fragments[i][r]);
          }
        }
        const u64 panels = swizzled_matrix(x[slot.index]);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBatchSteps * kWarpTiles; ++i) {
          const int r = i % kWarpTiles, step = in_stage + i / kWarpTiles;
          const int offset = step / kPanelSteps * kPanelBytes + step % kPanelSteps * kStepInputs * 2;
          wgmma<T>(sums[r], fragments[i / kWarpTiles][r], panels + offset / 16, unit > 0 || first > 0 || step > 0);
        }
        wgmma_commit();
        kDrains&& first + kBatchSteps == kUnitSteps ? wgmma_await<0>() : wgmma_await<1>();
        if (in_stage == 0 && (unit > 0 || first > 0)) release(&empty[previous]);
        if (in_stage + kBatchSteps == kStageSteps) previous = slot.index, slot.advance();
      }
    }
    wgmma_await<0>();
#pragma unroll
    for (int r = 0; r < kWarpTiles; ++r) pin(sums[r]);
    release(&empty[previous]);
  }
};
