// CausalConvWithState with TAPS taps, DILATION apart. A thread takes WIDTH channels over a run of RUN tokens; if WIDTH
// is above 1, they are contiguous and aligned in the input. A run is no shorter than the state, so only the first run's
// thread touches that, and it may be updated in place. Early reads: the weights, the bias and the past.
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

using Channels = Pack<T, WIDTH>;

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  const int channel = (blockIdx.y * kThreads + threadIdx.x) * WIDTH;
  if (channel >= p.channels) return await_previous();
  const i64 sequence = blockIdx.x / p.runs;
  const int first = blockIdx.x % p.runs * RUN, end = smaller(first + RUN, p.tokens);
  const auto state_index = [&](int at, int c) {
    return sequence * p.channels * kKept + (channel + c) * p.state_channel_stride + at * p.state_token_stride;
  };
  const T* in = p.in + sequence * p.sequence_stride + channel * p.channel_stride;
  const auto given = [&](int token) { return *reinterpret_cast<const Channels*>(in + token * p.token_stride); };
  // Negative tokens are those of the past.
  const auto input = [&](int token) {
    if (token >= 0) return given(token);
    Channels past = {};
#pragma unroll
    for (int c = 0; c < WIDTH; ++c)
      if (p.past) past.at[c] = p.past[state_index(kKept + token, c)];
    return past;
  };

  float weights[WIDTH][TAPS], bias[WIDTH];
#pragma unroll
  for (int c = 0; c < WIDTH; ++c) {
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) weights[c][tap] = to_float(p.weights[(channel + c) * TAPS + tap]);
    bias[c] = p.bias ? to_float(p.bias[channel + c]) : 0.f;
  }
  Channels window[kKept + kBatch];
  if (first > 0) await_previous();
#pragma unroll
  for (int i = 0; i < kKept; ++i) window[i] = input(first - kKept + i);
  if (first == 0) await_previous();

  const bool faulted = p.fault->raised;
  Channels kept[kKept + 1];
#pragma unroll
  for (int i = 0; i < kKept; ++i) kept[i] = first == 0 ? input(p.tokens - kKept + i) : Channels{};
  Channels* out = reinterpret_cast<Channels*>(p.out + sequence * p.tokens * p.channels + channel);
  for (int token = first; token < end; token += kBatch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) window[kKept + i] = token + i < end ? given(token + i) : Channels{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (token + i >= end) break;
      Channels result;
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        float sum = bias[c];
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap)
          sum = fmaf(weights[c][tap], to_float(window[i + tap * DILATION].at[c]), sum);
        result.at[c] = from_float<T>(SILU ? silu(sum) : sum);
      }
      out[i64(token + i) * (p.channels / WIDTH)] = result;
    }
#pragma unroll
    for (int i = 0; i < kKept; ++i) window[i] = window[i + kBatch];
  }
  if (first > 0) return;
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    if (faulted) kept[i] = input(i - kKept);
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) p.present[state_index(i, c)] = kept[i].at[c];
  }
}
