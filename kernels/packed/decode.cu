// Split-KV attention for a few tokens, straight from the packed cache.
//
// Parameters: those of encode.cuh and decode_ring.cuh, and all of variant.cuh; WARPS; BLOCKS, as in
// attention/decode.cu. COLUMNS is 4 or 8. With FUSED the kernel also appends the token and applies any gates; otherwise
// append.cu has appended.
//
// A tile of KEYS rows is one strip for each of the first warps. Every warp keeps a softmax of its own and meets no
// other until the end of the chunk. Then a warp for each column merges them in order, and rotates the result back.
// Queries and weights are fp16 for either T.
//
// With RECENT, the block that has a query tile's last chunk takes all its exact rows, before its packed ones. For a
// sequence with at most kSpare tokens, that block of its first query tile also updates the ring.
//
// Early reads: the spans, the tasks and the fault; with FUSED, also the constants of the heads, the block table, the
// slots of exact rows, and the packed and the exact rows of earlier steps.
#include "attention/decode_merge.cuh"
#include "packed/decode_state.cuh"
#include "packed/encode.cuh"

struct Params {
  Problem<Variant> problem;
  Projections<T> in;
  HeadConstants<T> constants;
  Centring centring;
  Scoring<Variant> scoring;
  Schedule<Variant> schedule;
  T* y;  // [batch, tokens, heads, head size]
  Merging<Variant> merging;
  Recent recent;
};

constexpr int kWarps = WARPS, kThreads = kWarps * kWarp, kStreamers = kKeys / kStrip;
constexpr bool kFused = FUSED, kGated = kFused && Head::kGated;
constexpr int kValueTable = kSame<Keys, Values> ? 0 : kTableEntries<Keys>;

// What the block with a query tile's last chunk holds of the sequence's end.
template <bool kExact>
struct Newest {
  u8 rows[2][kPadded + 16];  // the last key and value, packed
};

template <>
struct Newest<true> {
  StagedRows staged;
  Rotated unpacked[2][kWarp];  // the step's key and value, by lane
};

struct Shared {
  TableEntry tables[larger(kValueTable + kTableEntries<Values>, 1)];
  union {
    Stage stages[kStages];
    WarpPartial partials[kColumns];
  } warps[kStreamers];
  Query queries[kColumns];
  Staging staging[kWarps];
  Newest<kHasRecent> newest;
  u32 is_last, padding[3];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host and the kernel disagree on shared memory");

DEVICE u8* last_row(const Params& p, const Cursor<Variant>& at, Role role) {
  const i64 last = p.problem.row_index(at.sequence, at.kv_head, at.span.length - 1);
  return role == kKey ? Keys::row(p.problem.keys, last) : Values::row(p.problem.values, last);
}

DEVICE void store_packed(const Rotated& rotated, Role role, u8* row) {
  kSame<Keys, Values> || role == kKey ? rotated.store_row<Keys>(row) : rotated.store_row<Values>(row);
}

// Puts the query tile's queries into shared memory, and for its last chunk the newest rows. FUSED without RECENT also
// appends those.
template <bool kExact>
DEVICE void prepare(const Params& p, const Cursor<Variant>& at, Shared& shared, Newest<kExact>& newest, int warp,
                    int lane) {
  const Problem<Variant>& problem = p.problem;
  const int columns = columns_of(problem, at);
  const bool needs_newest = at.chunk + 1 == at.chunks && (kFused || !kExact);
#pragma unroll 1
  for (int index = warp; index < columns + (needs_newest ? 2 : 0); index += kWarps) {
    const Column column(problem, at, smaller(index, columns - 1));
    const Role role = Role(larger(index + kKey - columns, 0));
    const int side = role == kValue, bytes = role == kKey ? Keys::kBytes : Values::kBytes;
    [[maybe_unused]] u8* cached = last_row(p, at, role);
    if constexpr (!kFused && !kExact) {
      if (role != kQuery) {
        copy_row(newest.rows[side], cached, bytes, lane);
        continue;
      }
    }
    const i64 row = column.row(problem, at);
    const Rotator rotate(p.constants, p.centring, row, at.span.start + column.token, at.kv_head, shared.staging[warp],
                         lane);
    await_previous();
    const Rotated rotated = rotate(role, load_head(p.in, role, row, role == kQuery ? column.head : at.kv_head, lane));
    if (role == kQuery) {
      rotated.store_query(shared.queries[index].channels);
    } else if constexpr (kFused && kExact) {
      rotated.store_exact(newest.staged[at.span.start].sides[side]);
      newest.unpacked[side][lane] = rotated;
    } else if constexpr (kFused) {
      store_packed(rotated, role, newest.rows[side]);
      sync_warp();
      if (at.first_column == 0) copy_row(cached, newest.rows[side], bytes, lane);
    }
  }
  await_previous();
}

// The rows that one of the query tile's columns sees.
DEVICE Range visible_to(const Params& p, const Cursor<Variant>& at, int index) {
  return visible(p.problem, at.span, Column(p.problem, at, index).token);
}

// The end of the rows that any column sees packed.
DEVICE int packed_end(const Params& p, const Cursor<Variant>& at) {
  return kHasRecent ? visible_to(p, at, columns_of(p.problem, at) - 1).end - kRecent : at.span.length;
}

// One warp's way through a chunk's exact rows: only the last chunk has any. All warps call all of its methods.
template <bool kExact>
class ExactPass {
 public:
  DEVICE ExactPass(const Params& p, const Cursor<Variant>& at, Newest<kExact>& newest)
      : p_(p), at_(at), newest_(newest) {}

  // Before the ring is filled.
  DEVICE void request() const {
    if (!is_due()) return;
    rows().prefetch();
    if constexpr (kFused) newest_.staged.request(rows(), at_.span.start);
  }

  // Before `prepare`.
  DEVICE void load_ahead(int warp, int lane) {
    // Left undefined, the strip would keep its registers through the packed rows of the chunk before.
    ahead_ = {}, strip_ = first_strip(warp);
    is_ahead_ = ExactStrip::kFits && is_due() && warp < kStreamers && strip_ < own_strip();
    if (!is_due()) return;
    if (is_ahead_) load(ahead_, strip_, held(), {0, ExactStrip::kParts}, lane);
    if constexpr (kFused) {
      only_change_ = rows().only_change();
      await_copies<kStages>();
    }
  }

  // After `prepare` and a barrier.
  DEVICE void add_to(State& state, int warp, int lane) const {
    if (is_ahead_) state.add_exact(p_.scoring, ahead_, strip_, false, [](int) {});
    if (!is_due() || warp >= kStreamers) return;
    const int last = own_strip(), first_own = larger(strip_of(visible_to(p_, at_, 0).end - 1), 0);
    // What the warp takes after the strips that fall to it by their numbers.
    const Range extra = warp == kStreamers - 1   ? Range{kFirstRows, 0}
                        : warp == kStreamers - 2 ? Range{first_own, last + 1}
                                                 : Range{0, 0};
    int dealt = strip_ + (is_ahead_ ? kStreamers : 0), next_extra = extra.begin;
#pragma unroll 1
    while (dealt < last || next_extra < extra.end) {
      const bool is_extra = dealt >= last;
      const int strip = is_extra ? next_extra++ : dealt;
      const Range good = strip == kFirstRows ? Range{0, smaller(held().end, kFirst)} : held();
      ExactStrip rows;
      state.add_exact(p_.scoring, rows, strip, is_extra, [&](int part) {
        if (ExactStrip::kFits && part > 0) return;
        const Range parts = {part, ExactStrip::kFits ? ExactStrip::kParts : part + 1};
        if (kFused && is_extra) {
          rows.load([&](int position) -> const ExactRow& { return newest_.staged[position]; }, strip, good, parts,
                    lane);
        } else {
          load(rows, strip, good, parts, lane);
        }
      });
      dealt += kStreamers;
    }
  }

  // No query of this step reads what this writes, so it comes last, and falls to warps that have no column to finish.
  DEVICE void append(int warp, int lane) const {
    if (!is_due() || at_.first_column != 0) return;
    if constexpr (kFused) {
      if (const int side = kWarps - 1 - warp; side < 2) {
        const Role role = side ? kValue : kKey;
        using Share = Stored<f16>;
        const Share* exact = reinterpret_cast<const Share*>(newest_.staged[at_.span.start].sides[side]);
        if (only_change_) reinterpret_cast<Share*>(only_change_->sides[side])[lane] = exact[lane];
        store_packed(newest_.unpacked[side][lane], role, last_row(p_, at_, role));
      }
      if (!kIsPaged<Variant> || only_change_) return;
    }
    if (p_.problem.tokens_of(at_.span) <= kSpare) rows().keep();
  }

 private:
  DEVICE bool is_due() const { return at_.chunk + 1 == at_.chunks; }

  DEVICE ExactRows rows() const {
    const ExactRow* own = kFused ? &newest_.staged[at_.span.start] : nullptr;
    return ExactRows(p_.recent, p_.problem, at_.sequence, at_.span, at_.kv_head, own);
  }

  // From global memory.
  DEVICE void load(ExactStrip& to, int strip, Range good, Range parts, int lane) const {
    const ExactRows all = rows();
    const auto row = [&](int position) -> const ExactRow& {
      return kFused ? all.earlier(position) : all[smaller(position, good.end - 1)];
    };
    to.load(row, strip, good, parts, lane);
  }

  // The positions after the first rows that any column sees exactly.
  DEVICE Range held() const {
    const Range earliest = visible_to(p_, at_, 0);
    return {larger(larger(earliest.end - kRecent, earliest.begin), kFirst), packed_end(p_, at_) + kRecent};
  }

  // Of the last column.
  DEVICE int own_strip() const { return strip_of(held().end - 1); }

  DEVICE int first_strip(int warp) const {
    const u32 oldest = strip_of(held().begin);
    return oldest + (warp + kStreamers - oldest % kStreamers) % kStreamers;
  }

  const Params& p_;
  const Cursor<Variant>& at_;
  Newest<kExact>& newest_;
  ExactStrip ahead_;
  int strip_;
  bool is_ahead_;
  ExactRow* only_change_ = nullptr;
};

template <>
class ExactPass<false> {
 public:
  template <bool kExact>
  DEVICE ExactPass(const Params&, const Cursor<Variant>&, Newest<kExact>&) {}
  DEVICE void request() const {}
  DEVICE void load_ahead(int, int) {}
  DEVICE void add_to(State&, int, int) const {}
  DEVICE void append(int, int) const {}
};

// Without RECENT the newest row is seen packed, and a strip gets it from shared memory.
template <bool kExact>
DEVICE void insert_newest(const Ring& ring, Stage& stage, const Newest<kExact>& newest, int index, int lane) {
  if constexpr (!kExact) {
    if (index >= kStrip) return;
    ring.keys.insert(stage.keys, index, newest.rows[0], lane);
    ring.values.insert(stage.values, index, newest.rows[1], lane);
    sync_warp();
  }
}

// The gates of the outputs at this offset.
DEVICE const T* gates_at(const Params& p, const Cursor<Variant>& at, i64 offset) {
  const i64 row = kIsPaged<Variant> ? p.problem.token_row(at.sequence, at.span, 0) : at.sequence;
  const int channel = offset - row * p.problem.heads() * kHead;
  return p.in.q + row * p.in.q_stride + channel / kHead * Head::kQuerySpacing + kHead + channel % kHead;
}

// An output behind its gate, rounded as separate nodes would.
DEVICE float gated(float output, float gate) { return rounded<T>(saturated<T>(output)) * rounded<T>(sigmoid(gate)); }

// Merges the warps' results for one column. Writes the output if this is the query tile's only chunk, and a partial
// otherwise.
DEVICE void finish(const Params& p, const Cursor<Variant>& at, const Shared& shared, int index, int lane) {
  const Column column(p.problem, at, index);
  const i64 offset = column.offset(p.problem, at);
  const Channels gates = kGated ? Channels::load(gates_at(p, at, offset), kHead, lane) : Channels{};
  float maximum = kNoMaximum, total = 0;
#pragma unroll
  for (const auto& warp : shared.warps) maximum = fmaxf(maximum, warp.partials[index].maximum);
  Channels sums = {};
#pragma unroll
  for (const auto& warp : shared.warps) {
    const WarpPartial& partial = warp.partials[index];
    const Channels values = Channels::load(reinterpret_cast<const float*>(partial.values), kPadded, lane);
    const float factor = fast_exp2(partial.maximum - maximum);
    total = fmaf(partial.total, factor, total);
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) sums.at[i] = fmaf(values.at[i], factor, sums.at[i]);
  }
  Rotation(lane).apply_transposed(sums);
  constexpr float kUnit = Values::kStep / kPadded;
  if (at.chunks > 1) {
    Partial<Variant>& partial = *p.merging.partial(p.schedule, at, at.chunk, index);
    sums.store(reinterpret_cast<float*>(partial.values), kHead, kUnit, lane);
    if (lane == 0) partial.maximum = maximum, partial.total = total;
  } else {
    const float factor = kUnit * p.scoring.normalizer(maximum, total, column.head);
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i)
      sums.at[i] = kGated ? gated(sums.at[i] * factor, gates.at[i]) : sums.at[i] * factor;
    sums.store(p.y + offset, kHead, 1.f, lane);
  }
}

// All kThreads threads of a block call this. It waits for the previous launch, and then calls `idle` if there is no
// work.
template <class Idle>
DEVICE void decode(const Params& p, Shared& shared, int warp, int lane, Idle idle) {
  const bool faulted = p.problem.fault->raised;
  Cursor<Variant> at(p.problem, p.schedule);
  const Padding<Variant> padding(p.problem);
  if (faulted || at.done()) {
    await_previous();
    if (!faulted) padding.clear(p.problem, p.y);
    return idle();
  }
  if constexpr (!kFused) await_previous();

  auto& own = shared.warps[warp % kStreamers];
  for (bool first = true; !at.done(); first = false, at.next_chunk(p.problem, p.schedule)) {
    // What follows from the lane is worked out anew in each part, so that it holds no registers through the others.
    lane = opaque(lane) & (kWarp - 1);
    ExactPass<kHasRecent> exact(p, at, shared.newest);
    exact.request();
    const int end = warp < kStreamers ? smaller(at.tiles.end * kKeys, packed_end(p, at)) : 0;
    const Range rows = {at.tiles.begin * kKeys + warp * kStrip, end};
    Ring ring(p.problem, at, rows, own.stages, lane);
    if (first) {
      if constexpr (kValueTable > 0) fill_table<Keys>(shared.tables);
      fill_table<Values>(shared.tables + kValueTable);
    }
    exact.load_ahead(warp, lane);
    prepare(p, at, shared, shared.newest, warp, lane);
    sync_block();

    const u32 table = shared_address(shared.tables) + 4 * lane;
    State state(p.problem, at, shared.queries, table, table + kValueTable * sizeof(TableEntry), lane);
    exact.add_to(state, warp, lane);
    state.turn_to_packed();
    for (int row = rows.begin; row < rows.end; row += kKeys) {
      Stage& stage = ring.take();
      insert_newest(ring, stage, shared.newest, at.span.length - 1 - row, lane);
      state.add(p.scoring, ring, stage, row);
      ring.refill(p.problem, at);
    }
    if (warp < kStreamers) state.write(own.partials);
    sync_block();

    lane = opaque(lane) & (kWarp - 1);
    if (warp < columns_of(p.problem, at)) finish(p, at, shared, warp, lane);
    exact.append(warp, lane);
    if (at.chunks == 1) {
      sync_block();
    } else {
      p.merging.arrive(p.problem, p.schedule, p.scoring, at, shared.is_last, [&](i64 offset, float low, float high) {
        if constexpr (kGated) {
          const u32 gates = *reinterpret_cast<const u32*>(gates_at(p, at, offset));
          low = gated(low, low_of<T>(gates)), high = gated(high, high_of<T>(gates));
        }
        *reinterpret_cast<u32*>(p.y + offset) = pack_pair<T>(saturated<T>(low), saturated<T>(high));
      });
    }
  }
  padding.clear(p.problem, p.y);
}

NIBBLE_SHARED_BYTES(sizeof(Shared));

NIBBLE_KERNEL(kThreads, BLOCKS) {
  release_next();
  preload(p);
  const u32 started = nanoseconds();
  const int warp = shuffle(int(threadIdx.x) / kWarp, 0), lane = threadIdx.x % kWarp;
  decode(p, *reinterpret_cast<Shared*>(shared_memory()), warp, lane, [&] {
    if (p.schedule.holds_place) hold_place(started);
  });
}
