// What decode.cuh does with the end of a sequence, in the block that has a query tile's last chunk. With RECENT that is
// a pass over the exact rows, in the order of decode_exact.cuh, and the upkeep of their ring.
#pragma once

#include "packed/decode_params.cuh"
#include "packed/decode_state.cuh"

namespace packed {

// Its part of shared memory.
template <bool kExact>
struct Newest {
  u8 rows[2][kPadded + 16];  // the last key and value, packed
};

template <>
struct Newest<true> {
  StagedRows staged;
  Rotated unpacked[2][kWarp];  // the step's key and value, by lane
};

// The strips of a query tile's exact rows, after the first rows.
struct ExactStrips {
  Range held;  // the positions that any column sees exactly

  DEVICE ExactStrips(const Params& p, const Cursor<Variant>& at) {
    const Range earliest = visible_to(p, at, 0);
    held = {larger(larger(earliest.end - kRecent, earliest.begin), kFirst), packed_end(p, at) + kRecent};
  }

  // That of the last column.
  DEVICE int own() const { return strip_of(held.end - 1); }

  // The first that falls to a warp. It has none unless this is before `own`.
  DEVICE int first_of(int warp) const {
    const u32 oldest = strip_of(held.begin);
    return oldest + (warp + kStreamers - oldest % kStreamers) % kStreamers;
  }
};

// One warp's way through a chunk's exact rows: only the last chunk has any. All warps call all of its methods.
template <bool kExact>
class ExactPass {
 public:
  DEVICE ExactPass(const Params& p, const Cursor<Variant>& at, Newest<kExact>& newest)
      : p_(p), at_(at), newest_(newest), strips_(p, at) {}

  // Asks for the rows in L2. In a phase the filler has done so.
  DEVICE void prefetch() const {
    if (is_due()) rows().prefetch();
  }

  // One of these two comes first. They wait for no loads.
  DEVICE void load_ahead(int warp, int lane) {
    // Left undefined, the strip would keep its registers through the packed rows of the chunk before.
    take_ahead({}, LoadedStrip::kFits, warp);
    if (is_ahead_) load(ahead_, strip_, strips_.held, all_parts(), lane);
  }
  DEVICE void take_ahead(const LoadedStrip& strip, bool exists, int warp) {
    ahead_ = strip, strip_ = strips_.first_of(warp);
    is_ahead_ = exists && is_due() && warp < kStreamers && strip_ < strips_.own();
  }

  // Before the ring is filled.
  DEVICE void request() {
    if (!kFused || !is_due()) return;
    newest_.staged.request(rows(), at_.span.start);
    only_change_ = rows().only_change();
  }

  // Clears that strip's junk, and so waits for its loads. A phase has time for this. Otherwise `add_to` does it.
  DEVICE void clear_ahead(int lane) {
    if (is_ahead_ && !is_cleared_) cleared_.take(ahead_, strip_, strips_.held, all_parts(), lane);
    is_cleared_ = true;
  }

  // Once the ring is filled.
  DEVICE void await() const {
    if (kFused && is_due()) await_copies<kStages>();
  }

  // After those, `prepare` and a barrier.
  DEVICE void add_to(State& state, int warp, int lane) {
    if (is_ahead_) clear_ahead(lane), state.add_exact(p_.scoring, cleared_, strip_, false, [](int) {});
    if (!is_due() || warp >= kStreamers) return;
    const int last = strips_.own(), first_own = larger(strip_of(visible_to(p_, at_, 0).end - 1), 0);
    // What the warp takes after the strips that fall to it by their numbers.
    const Range extra = warp == kStreamers - 1   ? Range{kFirstRows, 0}
                        : warp == kStreamers - 2 ? Range{first_own, last + 1}
                                                 : Range{0, 0};
    int dealt = strip_ + (is_ahead_ ? kStreamers : 0), next_extra = extra.begin;
#pragma unroll 1
    while (dealt < last || next_extra < extra.end) {
      const bool is_extra = dealt >= last;
      const int strip = is_extra ? next_extra++ : dealt;
      const Range good = strip == kFirstRows ? Range{0, smaller(strips_.held.end, kFirst)} : strips_.held;
      ExactStrip rows;
      state.add_exact(p_.scoring, rows, strip, is_extra, [&](int part) {
        if (LoadedStrip::kFits && part > 0) return;
        const Range parts = LoadedStrip::kFits ? all_parts() : Range{part, part + 1};
        LoadedStrip loaded;
        if (kFused && is_extra) {
          loaded.load([&](int position) -> const ExactRow& { return newest_.staged[position]; },
                      exact_strip(strip).begin, parts, lane);
        } else {
          load(loaded, strip, good, parts, lane);
        }
        rows.take(loaded, strip, good, parts, lane);
      });
      dealt += kStreamers;
    }
  }

  // With FUSED, appends the step's key and value. No query of this step reads them, so two warps do it late. With
  // four columns they have none to finish.
  DEVICE void append(int warp, int lane) const {
    const u32 side = 3 - warp;
    if (!kFused || !writes() || side > 1) return;
    const Role role = side ? kValue : kKey;
    using Share = Stored<f16>;
    const Share* exact = reinterpret_cast<const Share*>(newest_.staged[at_.span.start].sides[side]);
    if (only_change_) reinterpret_cast<Share*>(only_change_->sides[side])[lane] = exact[lane];
    store_packed(newest_.unpacked[side][lane], role, last_row(p_, at_, role));
  }

  // Updates the ring, unless `append` does that.
  DEVICE void keep() const {
    const bool is_appended = kFused && (!kIsPaged<Variant> || only_change_);
    if (writes() && !is_appended && p_.problem.tokens_of(at_.span) <= kSpare) rows().keep();
  }

 private:
  DEVICE static Range all_parts() { return {0, LoadedStrip::kParts}; }
  DEVICE bool is_due() const { return at_.chunk + 1 == at_.chunks; }
  DEVICE bool writes() const { return is_due() && at_.first_column == 0; }

  DEVICE ExactRows rows() const {
    const ExactRow* own = kFused ? &newest_.staged[at_.span.start] : nullptr;
    return ExactRows(p_.recent, p_.problem, at_.sequence, at_.span, at_.kv_head, own);
  }

  // From global memory.
  DEVICE void load(LoadedStrip& to, int strip, Range good, Range parts, int lane) const {
    const ExactRows all = rows();
    const auto row = [&](int position) -> const ExactRow& {
      return kFused ? all.in_ring(position) : all[smaller(position, good.end - 1)];
    };
    to.load(row, exact_strip(strip).begin, parts, lane);
  }

  const Params& p_;
  const Cursor<Variant>& at_;
  Newest<kExact>& newest_;
  ExactStrips strips_;
  LoadedStrip ahead_;
  ExactStrip cleared_ = {};
  int strip_;
  bool is_ahead_, is_cleared_ = false;
  ExactRow* only_change_ = nullptr;
};

template <>
class ExactPass<false> {
 public:
  template <bool kExact>
  DEVICE ExactPass(const Params&, const Cursor<Variant>&, Newest<kExact>&) {}
  DEVICE void prefetch() const {}
  DEVICE void load_ahead(int, int) {}
  DEVICE void take_ahead(const LoadedStrip&, bool, int) {}
  DEVICE void request() {}
  DEVICE void clear_ahead(int) {}
  DEVICE void await() const {}
  DEVICE void add_to(State&, int, int) const {}
  DEVICE void append(int, int) const {}
  DEVICE void keep() const {}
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

}  // namespace packed
