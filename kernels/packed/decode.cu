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
#include "packed/decode_newest.cuh"

constexpr int kValueTable = kSame<Keys, Values> ? 0 : kTableEntries<Keys>;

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
    // The shuffle keeps the work on the address ahead of the wait.
    const T* head = head_at(p.in, role, row, role == kQuery ? column.head : at.kv_head);
    head = reinterpret_cast<const T*>(shuffle(reinterpret_cast<u64>(head), 0));
    await_previous();
    const Rotated rotated = rotate(role, Head::Lanes::load(head, lane));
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
  const auto fill_tables = [&] {
    if constexpr (kValueTable > 0) fill_table<Keys>(shared.tables);
    fill_table<Values>(shared.tables + kValueTable);
  };
  if constexpr (!kFused) fill_tables(), await_previous();

  auto& own = shared.warps[warp % kStreamers];
  for (bool first = true; !at.done(); first = false, at.next_chunk(p.problem, p.schedule)) {
    // What follows from the lane is worked out anew in each part, so that it holds no registers through the others.
    lane = opaque(lane) & (kWarp - 1);
    ExactPass<kHasRecent> exact(p, at, shared.newest);
    exact.request();
    const int end = warp < kStreamers ? smaller(at.tiles.end * kKeys, packed_end(p, at)) : 0;
    const Range rows = {at.tiles.begin * kKeys + warp * kStrip, end};
    Ring ring(p.problem, at, rows, own.stages, lane);
    if (kFused && first) fill_tables();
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
    // A warp without packed rows has time for this while the others take theirs.
    const bool has_time = rows.begin >= rows.end;
    if (has_time) exact.append(warp, lane);
    sync_block();

    lane = opaque(lane) & (kWarp - 1);
    if (warp < columns_of(p.problem, at)) finish(p, at, shared, warp, lane);
    if (!has_time) exact.append(warp, lane);
    exact.keep();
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
