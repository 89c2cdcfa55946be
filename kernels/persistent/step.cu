// A run of a decode step's nodes as one launch, with one block on each multiprocessor. The nodes are its phases:
// products, and between two of them perhaps a mixer. They have the bits of their own kernels. Three kinds of warps go
// through the phases, each at its own pace:
//
//   warps 0 to 7    the workers wait for a phase's inputs (exchange.cuh), and do its arithmetic
//   warp 8          the filler fills the ring with the phases' weights and caches (ring.cuh)
//   warps 9 to 11   the finishers turn the workers' sums into a product's results (finish.cuh)
//
// Each product must take all results of the phase before. Then it cannot end anywhere before all earlier phases have
// read their inputs, and a later one may use their scratch and their counters.
//
// Parameters: those of linear/layout.cuh; TOKENS, SPAN_UNITS and HAS_DENSE (product.cuh); FRONT_UNITS (up_order.cuh);
// ACTIVATION (finish.cuh); PRODUCTS, ATTENTIONS, DELTAS and ROUTINGS, the lengths of the table's lists; with any
// ATTENTIONS, those of attention/variant.cuh, or of packed/decode.cuh; with any DELTAS, those of hybrid/step_head.cuh;
// with any ROUTINGS, those of experts.cuh, and the experts' format as EXPERT_BITS and so on; SHARED_BYTES, all that
// there is.
#define WORKERS 256

#include "persistent/product.cuh"
#include "ptx/registers.cuh"
template <class W>
using ProductOf = ProductPhase<W, TOKENS, SPAN_UNITS, HAS_DENSE, (ROUTINGS > 0)>;
using Product = ProductOf<LaneWeights>;

#if ATTENTIONS
#include "attention/variant.cuh"
#ifdef KEY_BITS
#include "persistent/packed.cuh"
using Attention = packed::PackedPhase;
#else
#include "persistent/attention.cuh"
using Attention = AttentionPhase<Variant>;
#endif
constexpr int kLargestOfAttention = Attention::kSlotBytes;
#else
constexpr int kLargestOfAttention = 0;
#endif

#if DELTAS
#include "persistent/delta.cuh"
using Delta = delta::DeltaPhase;
#endif

#if ROUTINGS
#include "persistent/experts.cuh"
using Up = ProductOf<LaneWeightsOf<EXPERT_BITS, EXPERT_BLOCK, EXPERT_ZERO_POINTS, EXPERT_FP4>>;
static_assert(Up::Weights::kUnitBytes == EXPERT_UNIT_BYTES, "the host and the kernel disagree on the layout");
using Experts = ExpertPhases<Product, Up, SPAN_UNITS>;
#else
using Up = Product;
#endif
constexpr bool kHasTwoFormats = !kSame<Up, Product>;

struct Params {
  u32* stamps;  // or null: [phase][block][had its inputs, was done], in nanoseconds
  ExchangeRecord exchange;
  int tokens;
  ProductRecord products[PRODUCTS];
#if ATTENTIONS
  Attention::Record attentions[ATTENTIONS];
#endif
#if DELTAS
  Delta::Record deltas[DELTAS];
#endif
#if ROUTINGS
  Routing routings[ROUTINGS];
#endif
};

struct Brief {
  ProductBrief product;
#if ATTENTIONS
  Attention::Record attention;
#endif
};

// All but the ring.
struct Scratch {
  // The workers meet before and after a mixer.
  union {
    Product::Shared product;
#if ATTENTIONS
    Attention::Shared attention;
#endif
#if DELTAS
    Delta::Shared delta;
#endif
#if ROUTINGS
    Experts::Shared experts;
#endif
  };
  BatchSums<TOKENS> sums;
  Briefs<Brief> briefs;
#if ATTENTIONS
  Attention::Start starts[kWorkerWarps];
#endif
#if ROUTINGS
  Experts::Choices choices;
#endif
  u32 faulted;
};

constexpr int kLargestPiece = larger(larger(Product::kSlotBytes, Up::kSlotBytes), kLargestOfAttention);
constexpr int kSlotBytes = ceil_div(kLargestPiece, 128) * 128;
using Slots = Ring<kSlotBytes, (SHARED_BYTES - sizeof(Scratch)) / (kSlotBytes + 2 * sizeof(Barrier))>;

struct Shared {
  Slots ring;
  Scratch scratch;
};

// One thread's readings of the clock, for the profile.
class Stamps {
 public:
  DEVICE Stamps(const Params& p, u32 thread) : p_(p), is_on_(opaque(p.stamps && threadIdx.x == thread)) {}

  DEVICE void has_inputs() const { read(0); }
  DEVICE void is_done() const { read(1); }
  DEVICE void next_phase() { ++phase_; }

 private:
  DEVICE void read(int which) const {
    if (is_on_) p_.stamps[(phase_ * gridDim.x + blockIdx.x) * 2 + which] = nanoseconds();
  }

  const Params& p_;
  u32 is_on_, phase_ = 0;
};

DEVICE int tokens_of(const Params& p) { return TOKENS == 1 ? 1 : p.tokens; }

DEVICE void fill(const Params& p, Shared& shared, [[maybe_unused]] Exchange& exchange) {
  Filler<Slots> filler(shared.ring);
#if ATTENTIONS
  Attention::Start start;
#endif
  [[maybe_unused]] int attentions = 0, deltas = 0, routings = 0;
#pragma unroll 1
  for (int index = 0; index < PRODUCTS; ++index) {
    const ProductRecord& product = p.products[index];
    const bool is_routed = ROUTINGS > 0 && product.form == kExpertsUp;
    const Range tiles = is_routed ? product.own_early_tiles() : product.own_tiles();
    if (kHasTwoFormats && is_routed)
      Up(product).fill_whole(filler, Up(product).weights_of(tiles.begin), tiles.size());
    else
      Product(product, tiles).fill(filler);
#if ROUTINGS
    if (is_routed) {
      Experts::fill(product, p.products[++index], p.routings[routings], filler, shared.scratch.choices, routings,
                    exchange);
      ++routings;
      continue;
    }
#endif
#if ATTENTIONS
    if (product.then == kAttention && !shared.scratch.faulted)
      Attention::fill(p.attentions[attentions++], start, filler);
#ifdef KEY_BITS
    if (product.then == kAttention && !shared.scratch.faulted && attentions < ATTENTIONS)
      Attention::look_ahead(p.attentions[attentions], start);
#endif
#endif
#if DELTAS
    if (product.then == kDelta) Delta::prefetch(p.deltas[deltas++], threadIdx.x % kWarp);
#endif
  }
}

DEVICE void work(const Params& p, Shared& shared, Exchange& exchange, int warp) {
  // The shuffle keeps it in a register. The assembler would read it from a slow special one again and again.
  const int lane = shuffle(threadIdx.x, threadIdx.x) % kWarp;
  Scratch& scratch = shared.scratch;
  Worker<Slots> worker = {shared.ring, warp, lane};
  Stamps stamps(p, 0);
  [[maybe_unused]] int deltas = 0;
  Briefs<Brief>::Position at;
#pragma unroll 1
  for (int index = 0; index < PRODUCTS; ++index, scratch.briefs.release(at), at.advance()) {
    const Brief& brief = scratch.briefs.await(at);
    const Mixer then = brief.product.record.then;
#if ROUTINGS
    if (brief.product.record.form == kExpertsDown) {
      Experts::work(brief.product, worker, scratch.experts, scratch.sums, exchange, [&] { stamps.has_inputs(); });
      stamps.next_phase();
      continue;
    }
#endif
    Product::work<Up>(brief.product, worker, scratch.product, scratch.sums, exchange, tokens_of(p),
                      [&] { stamps.has_inputs(); });
    if (!Product::is_narrow(brief.product.record)) stamps.next_phase();
    if (then == kNoMixer) continue;
#if ATTENTIONS
    if (then == kAttention)
      Attention::work(brief.attention, scratch.starts[warp], worker, scratch.attention, exchange, scratch.faulted);
#endif
#if DELTAS
    if (then == kDelta) Delta::work(p.deltas[deltas++], scratch.delta, exchange, warp, lane);
#endif
    stamps.is_done(), stamps.next_phase();
  }
}

// Writes the briefs in their order.
class Briefer {
 public:
  DEVICE void write_next(const Params& p, Briefs<Brief>& briefs, int lane) {
    if (products_ == PRODUCTS) return;
    const ProductRecord& product = p.products[products_++];
    briefs.write(at_, [&](Brief& brief) {
      if (kHasTwoFormats && product.form == kExpertsUp)
        Up(product).compose<Slots>(brief.product, lane);
      else
        Product(product).compose<Slots>(brief.product, lane);
#if ATTENTIONS
      if (product.then == kAttention) copy_record(brief.attention, p.attentions[attentions_++], lane);
#endif
    });
    at_.advance();
  }

 private:
  Briefs<Brief>::Position at_;
  int products_ = 0, attentions_ = 0;
};

// Brings later records from L2 into the larger of the constant caches, ahead of the filler and the briefer.
DEVICE void look_ahead(const Params& p, int index) {
  preload(p.products[smaller(index + 12, PRODUCTS - 1)]);
  [[maybe_unused]] const Mixer then = p.products[index].then;
#if ATTENTIONS
  if (then == kAttention) preload(p.attentions[smaller(index * ATTENTIONS / PRODUCTS + 3, ATTENTIONS - 1)]);
#endif
#if DELTAS
  if (then == kDelta) preload(p.deltas[smaller(index * DELTAS / PRODUCTS + 3, DELTAS - 1)]);
#endif
#if ROUTINGS
  if (p.products[index].form == kExpertsUp) {
    preload(p.products[smaller(index + 13, PRODUCTS - 1)]);
    preload(p.routings[smaller(index * ROUTINGS / PRODUCTS + 3, ROUTINGS - 1)]);
  }
#endif
}

DEVICE void finish(const Params& p, Shared& shared, Exchange& exchange, int warp) {
  const int lane = threadIdx.x % kWarp;
  Finisher<TOKENS, ACTIVATION> finisher(shared.scratch.sums, exchange, tokens_of(p), warp * kWarp + lane);
  Stamps stamps(p, WORKERS + kWarp);
  // These warps have time to spare, the last one most.
  Briefer briefer;
  const bool briefs = warp == kFinisherWarps - 1;
  [[maybe_unused]] int routings = 0;
#pragma unroll 1
  for (int index = -1; index < PRODUCTS; ++index) {
    // The experts have two phases. The second brief waits only for the workers to be past the router.
    const bool is_routed = ROUTINGS > 0 && index >= 0 && p.products[index].form == kExpertsUp;
#pragma unroll 1
    for (int i = 0; briefs && i <= is_routed; ++i) briefer.write_next(p, shared.scratch.briefs, lane);
    if (index < 0) continue;
    if (warp == 1) look_ahead(p, index);
    const ProductRecord& product = p.products[index];
#if ROUTINGS
    if (is_routed) {
      Experts::finish(product, p.products[++index], p.routings[routings], finisher, shared.scratch.choices, routings,
                      exchange, warp, [&] { stamps.is_done(), stamps.next_phase(); });
      ++routings;
      continue;
    }
#endif
    finisher.finish(product);
    if (!Product::is_narrow(product)) stamps.is_done(), stamps.next_phase();
    if (product.then != kNoMixer) stamps.next_phase();
  }
}

static_assert(sizeof(Shared) <= SHARED_BYTES);
NIBBLE_SHARED_BYTES(sizeof(Shared));
NIBBLE_COOPERATIVE;

NIBBLE_KERNEL(WORKERS + kWarp + kFinishers, 1) {
  await_previous();
  Shared& shared = *reinterpret_cast<Shared*>(pinned_shared_memory());
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0);
  shared.ring.open();
  if (threadIdx.x == WORKERS) {
    shared.scratch.sums.open();
    shared.scratch.briefs.open();
#if ROUTINGS
    shared.scratch.choices.open();
#endif
    // Both sides of the ring must agree on this.
    shared.scratch.faulted = p.exchange.timed_out.fault->raised;
  }
  sync_all();
  Exchange exchange(p.exchange);
  // Of 168 registers a thread, the other warps need half.
  if (warp < kWorkerWarps) {
    grow_registers<208>();
    work(p, shared, exchange, warp);
  } else {
    shrink_registers<88>();
    warp == kWorkerWarps ? fill(p, shared, exchange) : finish(p, shared, exchange, warp - kWorkerWarps - 1);
  }
  exchange.report();
}
