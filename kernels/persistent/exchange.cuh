// How one phase hands its results to the next, in all blocks, with no barrier and no fence.
//
// Each such result has a place of its own in the exchange, which clear.cu fills with ones before the launch. No 16-bit
// value with that pattern is ever sent, so a reader loads its inputs until none has it. A tensor outside the exchange
// was complete before the launch, may hold any pattern, and is read once.
#pragma once

#include "common/fault.cuh"
#include "ptx/coherent.cuh"

// Notes whether any 16-bit value that it has seen is unwritten.
class Gaps {
 public:
  DEVICE void look_at(u32 word) { highest_ = larger_halves(highest_, word); }
  DEVICE void look_at(ELEMENT value) { look_at(u32(value.bits)); }
  DEVICE void look_at(const Vector& vector) {
#pragma unroll
    for (const u32 word : vector.word) look_at(word);
  }
  DEVICE bool exist() const { return highest_ >= 0xffff0000 || u16(highest_) == 0xffff; }

  // Loads a value, a word or a vector, and looks at it.
  template <class V>
  DEVICE V operator()(const V* from) {
    const V value = load_coherent(from);
    look_at(value);
    return value;
  }

 private:
  u32 highest_ = 0;
};

struct ExchangeRecord {
  u8* begin;
  u64 bytes;
  Checker timed_out;
};

// A worker's use of the exchange. All lanes of a warp wait together.
class Exchange {
 public:
  DEVICE explicit Exchange(const ExchangeRecord& record) : record_(record) {}

  // For values that have been loaded from the tensor at `from`: calls `reload` for as long as `has_gaps`.
  template <class HasGaps, class Reload>
  DEVICE void complete(const void* from, HasGaps has_gaps, Reload reload) {
    const bool may_lack = holds(from);
    while (polls_again(may_lack && has_gaps(), tries_left_)) reload();
  }

  // The same, but only until the warp `has_some` of them.
  template <class HasGaps, class HasSome, class Reload>
  DEVICE void await_any(const void* from, HasGaps has_gaps, HasSome has_some, Reload reload) {
    const bool may_lack = holds(from);
    while (polls_for_any(may_lack && has_gaps(), has_some(), tries_left_)) reload();
  }

  // As `complete`, where `load(read)` loads all values, each by `read(address)`.
  template <class Load>
  DEVICE void receive(const void* from, Load load) {
    const bool may_lack = holds(from);
    Gaps gaps;
    do load(gaps = {});
    while (polls_again(may_lack && gaps.exist(), tries_left_));
  }

  // W is one or two 16-bit values, or a vector of zeros. The unwritten pattern is a NaN, and becomes another.
  template <class W>
  DEVICE static void send(W* to, W value) {
    if constexpr (sizeof(W) == 2) store_coherent(reinterpret_cast<u16*>(to), u16(smaller_halves(value.bits, 0xfffe)));
    if constexpr (sizeof(W) == 4) store_coherent(to, smaller_halves(value, 0xfffefffe));
    if constexpr (sizeof(W) == 16) store_coherent(to, value);
  }

  // Follows the last phase. A warp that has run out of tries has gone on with what it had, and so held up no other.
  DEVICE void report() const {
    if (tries_left_ <= 0) record_.timed_out.raise(blockIdx.x, 0);
  }

 private:
  DEVICE bool holds(const void* address) const {
    return u64(static_cast<const u8*>(address) - record_.begin) < record_.bytes;
  }

  const ExchangeRecord& record_;
  // For the whole launch. A try is a trip to L2, so these are some seconds in which the block really ran.
  int tries_left_ = 1 << 24;
};
