// CausalConvWithState with TAPS taps, DILATION apart. A thread takes one channel over a run of RUN tokens.
// A run is no shorter than the state, so only the first run's thread touches that, and it may be updated in place.
// Early reads: the weights, the bias and the past.
#include "common/fault.cuh"
#include "hybrid/formulas.cuh"

using T = ELEMENT;

constexpr int kThreads = 128;
constexpr int kKept = (TAPS - 1) * DILATION;
constexpr int kBatch = 8;  // loads that a thread has in flight
static_assert(kKept <= RUN);

struct Params {
  T* out;  // [batch, tokens, channels]
  T* present;
  const T* in;
  const T* weights;
  const T* bias;  // or null
  const T* past;  // or null
  const Fault* fault;
  i64 sequence_stride, channel_stride, token_stride;  // of `in`
  i64 state_channel_stride, state_token_stride;
  int channels, tokens, runs;
};

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  const int channel = blockIdx.y * kThreads + threadIdx.x;
  if (channel >= p.channels) return await_previous();
  const i64 sequence = blockIdx.x / p.runs;
  const int first = blockIdx.x % p.runs * RUN, end = smaller(first + RUN, p.tokens);
  const auto state_index = [&](int at) {
    return sequence * p.channels * kKept + channel * p.state_channel_stride + at * p.state_token_stride;
  };
  // Negative tokens are those of the past.
  const auto input = [&](int token) {
    if (token < 0) return p.past ? p.past[state_index(kKept + token)] : T{};
    return p.in[sequence * p.sequence_stride + channel * p.channel_stride + token * p.token_stride];
  };

  T weights[TAPS], window[kKept + kBatch], kept[kKept + 1];
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) weights[tap] = p.weights[channel * TAPS + tap];
  const T bias = p.bias ? p.bias[channel] : T{};
  if (first > 0) await_previous();
#pragma unroll
  for (int i = 0; i < kKept; ++i) window[i] = input(first - kKept + i);
  if (first == 0) await_previous();

  const bool faulted = p.fault->raised;
#pragma unroll
  for (int i = 0; i < kKept; ++i) kept[i] = first == 0 ? input(p.tokens - kKept + i) : T{};
  for (int token = first; token < end; token += kBatch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) window[kKept + i] = token + i < end ? input(token + i) : T{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (token + i >= end) break;
      float sum = to_float(bias);
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap)
        sum = fmaf(to_float(weights[tap]), to_float(window[i + tap * DILATION]), sum);
      p.out[(sequence * p.tokens + token + i) * p.channels + channel] = from_float<T>(SILU ? silu(sum) : sum);
    }
#pragma unroll
    for (int i = 0; i < kKept; ++i) window[i] = window[i + kBatch];
  }
  if (first > 0) return;
#pragma unroll
  for (int i = 0; i < kKept; ++i) p.present[state_index(i)] = faulted ? input(i - kKept) : kept[i];
}
