// The middle of a DeltaNet layer (hybrid/step_head.cuh) as a phase. A head's whole state fits the workers' registers,
// so it does not pass through the ring: the filler asks for it in L2, and the workers load it before they wait.
#pragma once

#include "hybrid/step_head.cuh"
#include "persistent/exchange.cuh"
#include "persistent/ring.cuh"

namespace delta {

class DeltaPhase {
  static constexpr int kRound = kWorkerWarps / kRoles, kColumns = kSize * kParts / WORKERS;
  static constexpr int kStateVectors = kRows * kSize * sizeof(S) / sizeof(Vector);

 public:
  using Record = StepArguments;

  struct Shared {
    Head heads[kRound];
    float gain[kSize];
  };

  DEVICE static void prefetch(const Record& p, int lane) {
    const Range own = own_heads(p);
#pragma unroll 1
    for (int index = own.begin; index < own.end; ++index) {
      const Vector* past = past_state(p, index);
      if (elect_one() && past) prefetch_bulk(past, kStateVectors * sizeof(Vector));
      Task(p, index, Role(smaller<int>(lane / 8, kValue)), lane % 8).prefetch();
    }
  }

  DEVICE static void work(const Record& p, Shared& shared, Exchange& exchange, int warp, int lane) {
    if (POOLED) {
      const int first = p.totals->rows * HEADS * kSize + blockIdx.x * WORKERS + threadIdx.x;
#pragma unroll 1
      for (int at = first; at < p.count * kSize; at += gridDim.x * WORKERS) Exchange::send(p.out + at, T{});
    }
    const Range own = own_heads(p);
    if (own.size() <= 0) return;
    sync_block();
    if (threadIdx.x >= WORKERS - kSize) shared.gain[threadIdx.x % kSize] = to_float(p.gain[threadIdx.x % kSize]);
#pragma unroll 1
    for (int index = own.begin; index < own.end; ++index) {
      // Each round begins with the preparation of its heads, and each head ends with its own warps.
      const int turn = (index - own.begin) % kRound, warps_head = index - turn + warp / kRoles;
      const Task task(p, warps_head, Role(warp % kRoles), lane);
      Head& head = shared.heads[turn];
      // Nothing waits for these loads until the head's inputs have come.
      Stored stored = {};
      if (const Vector* past = past_state(p, index)) load(stored, past);
      if (turn == 0 && warps_head < own.end) task.prepare(shared.heads[warp / kRoles], exchange);
      Slab<kColumns> slab = unpacked(stored);
      if (turn == 0) sync_block();
      const u32 earlier_readers = warps_head == index ? task.count_reader() : 0;
      const bool faulted = head.faulted;
      Vector* present = p.states.present + i64(POOLED ? head.present : index) * kStateVectors;
      if (!faulted) advance(slab, head, own_column(), p.scale);
      // A later layer uses the same counter, once it has this one's results.
      await_loaded(earlier_readers);
      sync_block();
      if (warps_head == index) task.finish<Exchange>(head, shared.gain, earlier_readers);
      if (writes_state(faulted)) store(slab, present);
      sync_block();
    }
  }

 private:
  // The first blocks take them, which have the shorter shares of the products.
  DEVICE static Range own_heads(const Record& p) {
    const int count = POOLED ? p.totals->rows * HEADS : p.count, each = ceil_div<u32>(count, gridDim.x);
    return {int(blockIdx.x) * each, smaller<int>((blockIdx.x + 1) * each, count)};
  }

  // Null for zeros.
  DEVICE static const Vector* past_state(const Record& p, int index) {
    const int past = past_of(p, index / HEADS);
    return POOLED && past < 0 ? nullptr : p.states.past + (i64(past) * HEADS + index % HEADS) * kStateVectors;
  }

  DEVICE static int own_column() { return threadIdx.x / kParts * kColumns; }

  // Four elements that lie together: a row's, or with VALUE_MAJOR a column's.
  using Four = Pack<u32, kQuad / kWordColumns>;
  static_assert(kColumns == kQuad);
  using Stored = Four[kRowGroups][kQuad];

  // Calls visit(place in the state, g, i) for row i of the thread's group g, or for its column i there.
  template <class Visit>
  DEVICE static void each_four(Visit visit) {
#pragma unroll
    for (int at = 0; at < kRowGroups * kQuad; ++at) {
      const int g = at / kQuad, i = at % kQuad, first_row = (g * kParts + own_part()) * kQuad;
      visit(VALUE_MAJOR ? (own_column() + i) * kRows + first_row : (first_row + i) * kSize + own_column(), g, i);
    }
  }

  DEVICE static float* element(Slab<kColumns>& slab, int g, int i, int word) {
    return VALUE_MAJOR ? &slab.rows[g][word].at[i] : &slab.rows[g][i].at[word * kWordColumns];
  }

  DEVICE static void load(Stored& stored, const Vector* state) {
    each_four([&](u32 place, int g, int i) { stored[g][i] = reinterpret_cast<const Four*>(state)[place / kQuad]; });
  }

  DEVICE static Slab<kColumns> unpacked(const Stored& stored) {
    Slab<kColumns> slab;
    each_four([&](u32, int g, int i) {
#pragma unroll
      for (int word = 0; word < kQuad / kWordColumns; ++word) unpack(stored[g][i].at[word], element(slab, g, i, word));
    });
    return slab;
  }

  DEVICE static void store(Slab<kColumns>& slab, Vector* state) {
    each_four([&](u32 place, int g, int i) {
      Four four;
#pragma unroll
      for (int word = 0; word < kQuad / kWordColumns; ++word) four.at[word] = pack(element(slab, g, i, word));
      reinterpret_cast<Four*>(state)[place / kQuad] = four;
    });
  }
};

}  // namespace delta
