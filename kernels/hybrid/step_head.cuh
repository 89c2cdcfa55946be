// One head's part in the middle of a DeltaNet layer, for step.cu and for the one-kernel step. Four warps prepare it,
// the whole block renews its state, and one warp applies the norm. Several heads share the convolution of a query and a
// key, so the last of them to have read its past writes its present.
//
// Parameters: ELEMENT, of 16 bits; TAPS; HEADS and KEY_HEADS; those of step_slab.cuh and step_formulas.cuh; POOLED, if
// the states are slots of a pool. The table of sequence_table.cuh then says which, and how many rows are no padding.
#pragma once

#include "common/fault.cuh"
#include "common/link.cuh"
#include "hybrid/sequence_table.cuh"
#include "hybrid/step_formulas.cuh"
#include "hybrid/step_slab.cuh"
#include "ptx/copy.cuh"

namespace delta {

constexpr int kKept = TAPS - 1, kHeadsPerKey = HEADS / KEY_HEADS;

enum Role { kQuery, kKey, kValue, kGates, kRoles };

struct States {
  Vector* present;
  const Vector* past;
};

struct StepArguments {
  T* out;  // [batch, heads, 128]
  States states;
  T* recent;  // the convolution's present, [batch, channels, TAPS - 1]
  const T* earlier;
  Rows<T> mixed, z, a, b;
  const T* filters;
  const T* filter_bias;   // or null
  const T* query_factor;  // or null
  const T* gain;
  const RATE* rate;
  const BIAS* bias;
  const Fault* fault;
  u32* readers;  // [batch, key heads, query or key]
  int count;     // of heads in the batch
  float scale, epsilon;
  const Totals* totals;
  const Sequence* sequences;
};

// The state that a sequence starts from, or -1 for zeros; and the one that it leaves.
DEVICE int past_of(const StepArguments& p, int sequence) { return POOLED ? p.sequences[sequence].past : sequence; }
DEVICE int present_of(const StepArguments& p, int sequence) {
  return POOLED ? p.sequences[sequence].present : sequence;
}

// After a fault a state is written as it was read, and a pool not at all.
DEVICE bool writes_state(bool faulted) { return !POOLED || !faulted; }

struct Head {
  float vectors[kGates][kSize];  // by role; the result takes the value's place
  float gate[kSize];
  T recent[kValue][kSize * kKept];
  float decay, beta;
  u32 faulted;
  int present;  // in a pool, the head that gets its state
};

// One warp's part in a round.
class Task {
 public:
  DEVICE Task(const StepArguments& p, int index, Role role, int lane)
      : p_(p), index_(index), sequence_(index / HEADS), head_(index % HEADS), role_(role), lane_(lane) {}

  // `link` is as in common/link.cuh.
  template <class Link>
  DEVICE void prepare(Head& head, Link& link) const {
    role_ == kGates ? open_gates(head, link) : convolve(head, link);
  }

  // Asks for the convolution's constants and past in L2. Eight lanes are enough.
  DEVICE void prefetch() const {
    const int past = larger(past_of(p_, sequence_), 0);
    const int at = lane_ * 128 / sizeof(T);
    if (at < kSize * TAPS) prefetch_line(p_.filters + first_channel() * TAPS + at);
    if (at < kSize * kKept) prefetch_line(p_.earlier + first_kept(past) + at);
  }

  // Counts this warp among those that have read its channels' past. It needs no fence: no data passes between blocks,
  // and the loads have ended, since their values went to shared memory before the block last met.
  DEVICE u32 count_reader() const {
    return role_ < kValue && lane_ == 0 ? atomic_cycle(readers(), kHeadsPerKey - 1) : 0;
  }

  template <class Link>
  DEVICE void finish(const Head& head, const float* gain, u32 earlier_readers) const {
    if (role_ == kGates) {
      const Lanes y = gated_norm(head.vectors[kValue], gain, head.gate, p_.epsilon, lane_);
#pragma unroll
      for (int g = 0; g < kGroups; ++g)
        Link::send(p_.out + i64(index_) * kSize + g * kWarp + lane_, from_float<T>(y.at[g]));
    } else if (role_ < kValue && shuffle(earlier_readers, 0) + 1 == kHeadsPerKey && writes_state(head.faulted)) {
      T* to = p_.recent + first_kept(present_of(p_, sequence_));
#pragma unroll
      for (int i = 0; i < kGroups * kKept; ++i) to[i * kWarp + lane_] = head.recent[role_][i * kWarp + lane_];
    }
  }

 private:
  DEVICE u32* readers() const { return p_.readers + index_ / kHeadsPerKey * kValue + role_; }
  DEVICE int first_channel() const {
    return (role_ * KEY_HEADS + (role_ == kValue ? head_ : head_ / kHeadsPerKey)) * kSize;
  }
  DEVICE i64 first_kept(int state) const {
    return (i64(state) * (2 * KEY_HEADS + HEADS) * kSize + first_channel()) * kKept;
  }

  template <class Link>
  DEVICE void open_gates(Head& head, Link& link) const {
    const RATE rate = p_.rate[head_];
    const BIAS bias = p_.bias[head_];
    float a, b;
    u32 faulted;
    link.receive(p_.a.first, [&](auto& read) {
      a = to_float(read(p_.a.address(sequence_, head_))), b = to_float(read(p_.b.address(sequence_, head_)));
      faulted = p_.fault->raised;
    });
    const float decay = decay_of(a, to_float(bias), decay_rate(to_float(rate))), beta = rounded<GATE>(sigmoid(b));
    if (lane_ == 0) head.decay = decay, head.beta = beta, head.faulted = faulted;
    if (POOLED && lane_ == 0) head.present = present_of(p_, sequence_) * HEADS + head_;
  }

  template <class Link>
  DEVICE void convolve(Head& head, Link& link) const {
    const int channel = first_channel() + lane_;
    const T factor = role_ == kQuery && p_.query_factor ? *p_.query_factor : from_float<T>(1.f);
    const int past = past_of(p_, sequence_);
    const T* earlier = p_.earlier + first_kept(past) + lane_ * kKept;
    T* recent = role_ == kValue ? p_.recent + first_kept(present_of(p_, sequence_)) : head.recent[role_ % kValue];
    recent += lane_ * kKept;
    // No value is used before all have been asked for, so that they take one trip to L2.
    T window[kGroups][TAPS], filters[kGroups][TAPS], biases[kGroups], z[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      biases[g] = p_.filter_bias ? p_.filter_bias[channel + g * kWarp] : T{};
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) filters[g][tap] = p_.filters[(channel + g * kWarp) * TAPS + tap];
#pragma unroll
      for (int tap = 0; tap < kKept; ++tap)
        window[g][tap] = POOLED && past < 0 ? T{} : earlier[g * kWarp * kKept + tap];
    }
    const T* mixed = p_.mixed.first + sequence_ * p_.mixed.stride + channel;
    const T* gates = p_.z.address(sequence_, head_ * kSize + lane_);
    u32 faulted;
    link.receive(mixed, [&](auto& read) {
#pragma unroll
      for (int g = 0; g < kGroups; ++g) window[g][kKept] = read(mixed + g * kWarp), z[g] = read(gates + g * kWarp);
      faulted = p_.fault->raised;
    });

    Lanes x;
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      float sum = to_float(biases[g]);
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) sum = fmaf(to_float(filters[g][tap]), to_float(window[g][tap]), sum);
      x.at[g] = rounded<T>(silu(sum));
    }
    if (role_ != kValue) x = unit_length(x, to_float(factor), head.vectors[role_], lane_);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      head.vectors[role_][g * kWarp + lane_] = x.at[g];
      if (role_ == kValue) head.gate[g * kWarp + lane_] = silu(to_float(z[g]));
#pragma unroll
      for (int i = 0; i < kKept; ++i)
        if (writes_state(faulted)) recent[g * kWarp * kKept + i] = faulted ? window[g][i] : window[g][i + 1];
    }
  }

  const StepArguments& p_;
  int index_, sequence_, head_;
  Role role_;
  int lane_;
};

// Advances the thread's columns from `column` on, and leaves their results in the values' place.
template <int kColumns>
DEVICE void advance(Slab<kColumns>& slab, Head& head, int column, float scale) {
  float* values = head.vectors[kValue] + column;
  const float decay = head.decay, beta = head.beta;
  slab.each(head.vectors[kKey], [&](float& s, float, int) { s *= decay; });
  Columns<kColumns> change;
#pragma unroll
  for (int c = 0; c < kColumns; ++c) change.at[c] = values[c];
  const auto recalled = slab.times(head.vectors[kKey]);
#pragma unroll
  for (int c = 0; c < kColumns; ++c) change.at[c] = beta * (change.at[c] - recalled.at[c]);
  slab.each(head.vectors[kKey], [&](float& s, float k, int c) { s = fmaf(k, change.at[c], s); });
  const auto read = slab.times(head.vectors[kQuery]);
  sync_warp();
#pragma unroll
  for (int c = 0; c < kColumns; ++c)
    if (own_part() == c) values[c] = rounded<T>(scale * read.at[c]);
}

}  // namespace delta
