// Split-KV attention for a few tokens, straight from the packed cache.
//
// Parameters: those of encode.cuh and decode_ring.cuh, and all of variant.cuh; WARPS.
// COLUMNS is 4 or 8. With FUSED the kernel also appends the token and applies any gates; otherwise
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
#pragma once

#include "packed/decode_newest.cuh"
#include "ptx/coherent.cuh"

namespace packed {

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

// Puts the query tile's queries into shared memory, and for its last chunk the newest rows. FUSED without RECENT also
// appends those.
template <bool kExact, class Link>
DEVICE void prepare(const Params& p, const Cursor<Variant>& at, Shared& shared, Newest<kExact>& newest, Link& link,
                    int warp, int lane) {
  const Problem<Variant>& problem = p.problem;
  const int columns = columns_of(problem, at);
  const bool needs_newest = at.chunk + 1 == at.chunks && (kFused || !kExact);
#pragma unroll 1
  for (int index = warp; index < columns + (needs_newest ? 2 : 0); index += kWarps) {
    const attention::Column column(problem, at, smaller(index, columns - 1));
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
    Head::Lanes given;
    link.receive(p.in.q, [&](auto& read) {
      given = Head::Lanes::load(head, lane, read);
      // A phase must know that the gates have come too. They are loaded again for their use.
      if (kGated && role == kQuery) Head::Lanes::load(head + kHead, lane, read);
    });
    const Rotated rotated = rotate(role, given);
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
  // Warps without a head wait for the previous launch here.
  if constexpr (kSame<Link, BetweenLaunches>) await_previous();
}

// The gates of the two outputs at this offset, if there are any.
DEVICE u32 gates_at(const Params& p, const Cursor<Variant>& at, i64 offset) {
  if constexpr (!kGated) return 0;
  const i64 row = kIsPaged<Variant> ? p.problem.token_row(at.sequence, at.span, 0) : at.sequence;
  const int channel = offset - row * p.problem.heads() * kHead;
  const T* query = p.in.q + row * p.in.q_stride + channel / kHead * Head::kQuerySpacing;
  return load_coherent(reinterpret_cast<const u32*>(query + kHead + channel % kHead));
}

// Sends two outputs behind any gates, rounded as separate nodes would.
template <class Link>
DEVICE void send(T* to, float low, float high, u32 gates) {
  const auto gated = [](float output, float gate) {
    return saturated<T>(kGated ? rounded<T>(saturated<T>(output)) * rounded<T>(sigmoid(gate)) : output);
  };
  Link::send(reinterpret_cast<u32*>(to), pack_pair<T>(gated(low, low_of<T>(gates)), gated(high, high_of<T>(gates))));
}

// What a lane needs to finish a column, other than the warps' results.
struct Ending {
  int head;
  i64 offset;
  u32 gates[kLaneChannels / 2];
  Rotation rotation;

  Ending() = default;
  DEVICE Ending(const Params& p, const Cursor<Variant>& at, int index, int lane) : rotation(lane) {
    const attention::Column column(p.problem, at, index);
    head = column.head, offset = column.offset(p.problem, at) + lane * kLaneChannels;
#pragma unroll
    for (int i = 0; i < kLaneChannels; i += 2) gates[i / 2] = has_outputs(lane) ? gates_at(p, at, offset + i) : 0;
  }

  DEVICE static bool has_outputs(int lane) { return lane * kLaneChannels < kHead; }
};

// Merges the warps' results for one column. Writes the output if this is the query tile's only chunk, and a partial
// otherwise.
template <class Link>
DEVICE void finish(const Params& p, const Cursor<Variant>& at, const Shared& shared, int index, const Ending& ending,
                   int lane) {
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
  ending.rotation.apply_transposed(sums);
  constexpr float kUnit = Values::kStep / kPadded;
  if (at.chunks > 1) {
    Partial<Variant>& partial = *p.merging.partial(p.schedule, at, at.chunk, index);
    sums.store(reinterpret_cast<float*>(partial.values), kHead, kUnit, lane);
    if (lane == 0) partial.maximum = maximum, partial.total = total;
  } else {
    const float factor = kUnit * p.scoring.normalizer(maximum, total, ending.head);
#pragma unroll
    for (int i = 0; i < kLaneChannels; i += 2)
      if (Ending::has_outputs(lane))
        send<Link>(p.y + ending.offset + i, sums.at[i] * factor, sums.at[i + 1] * factor, ending.gates[i / 2]);
  }
}

// The packed rows of the cursor's chunk. The last chunk has the exact rows too, so where the kernel itself cuts the
// chunks, it does that by strips and leaves the last one fewer.
template <class V>
DEVICE Range packed_rows(const Params& p, const Cursor<V>& at) {
  const int end = packed_end(p, at);
  if constexpr (kHasRecent && !kIsPaged<V>) {
    const int first = at.seen.begin * kKeys, strips = ceil_div<u32>(larger(end - first, 0), kStrip);
    constexpr int kSparedStrips = 4;
    const Range own = share(strips + kSparedStrips, at.chunks, at.chunk);
    return {first + own.begin * kStrip, smaller(first + own.end * kStrip, end)};
  }
  return {at.tiles.begin * kKeys, smaller(at.tiles.end * kKeys, end)};
}

// All kThreads threads of a block that has work call this. `link` is as in common/link.cuh. A phase may have the warp's
// first strip of exact rows of the first chunk at hand.
template <class Link>
DEVICE void decode(const Params& p, Shared& shared, Cursor<Variant>& at, Link& link, int warp, int lane,
                   LoadedStrip at_hand = {}) {
  constexpr bool kIsPhase = !kSame<Link, BetweenLaunches>;
  const auto fill_tables = [&](int thread, int threads) {
    if constexpr (kValueTable > 0) fill_table<Keys>(shared.tables, thread, threads);
    fill_table<Values>(shared.tables + kValueTable, thread, threads);
  };
  if constexpr (!kFused) fill_tables(threadIdx.x, kThreads), await_previous();

  auto& own = shared.warps[warp % kStreamers];
  for (bool first = true; !at.done(); first = false, at.next_chunk(p.problem, p.schedule)) {
    // What follows from the lane is worked out anew in each part, so that it holds no registers through the others.
    lane = opaque(lane) & (kWarp - 1);
    ExactPass<kHasRecent> exact(p, at, shared.newest);
    if constexpr (kIsPhase) {
      exact.take_ahead(at_hand, kSendsStrips && first, warp), at_hand = {};
    } else {
      exact.prefetch(), exact.load_ahead(warp, lane);
    }
    exact.request();
    const Range all = packed_rows(p, at), rows = {all.begin + warp * kStrip, warp < kStreamers ? all.end : 0};
    Ring ring(p.problem, at, rows, own.stages, lane);
    // In a phase, more than one strip would queue ahead of the queries.
    const int early_strips = kIsPhase && rows.size() > kKeys ? 1 : kStages;
    ring.fill(p.problem, at, early_strips);
    if constexpr (kIsPhase) exact.clear_ahead(lane);
    const u32 table = shared_address(shared.tables) + 4 * lane;
    State state(p.problem, at, shared.queries, table, table + kValueTable * sizeof(TableEntry), lane);
    // The last two warps are the last to get a head to prepare.
    if (kFused && first && warp >= kWarps - 2) fill_tables(warp % 2 * kWarp + lane, 2 * kWarp);
    prepare(p, at, shared, shared.newest, link, warp, lane);
    ring.fill(p.problem, at, kStages - early_strips);
    exact.await();
    sync_block();

    exact.add_to(state, warp, lane);
    state.turn_to_packed();
    for (int row = rows.begin; row < rows.end; row += kKeys) {
      Stage& stage = ring.take();
      insert_newest(ring, stage, shared.newest, at.span.length - 1 - row, lane);
      state.add(p.scoring, ring, stage, row);
      ring.refill(p.problem, at);
    }
    if (warp < kStreamers) state.write(own.partials);
    // A warp without packed rows has time for this while the others take theirs. A phase has time while its results
    // are on their way.
    const bool has_time = !kIsPhase && rows.begin >= rows.end;
    if (has_time) exact.append(warp, lane);

    // The last warps have the fewest packed rows, and so time to get ready.
    lane = opaque(lane) & (kWarp - 1);
    const int column = kWarps - 1 - warp;
    const bool finishes = column < columns_of(p.problem, at);
    const Ending ending = finishes ? Ending(p, at, column, lane) : Ending();
    sync_block();
    if (finishes) finish<Link>(p, at, shared, column, ending, lane);
    if (!has_time) exact.append(warp, lane);
    exact.keep();
    if (at.chunks == 1) {
      sync_block();
    } else {
      p.merging.arrive(p.problem, p.schedule, p.scoring, at, shared.is_last, [&](i64 offset, float low, float high) {
        send<Link>(p.y + offset, low, high, gates_at(p, at, offset));
      });
    }
  }
}

}  // namespace packed
