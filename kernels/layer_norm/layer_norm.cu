// out = (in - mean) / sqrt(variance + epsilon) * gain + shift over contiguous rows of T, one block a row.
// Statistics are fp32, and the variance is summed around the mean. Their order depends on the width alone.
#include "common/block_reduce.cuh"

constexpr int kThreads = 256;

struct Params {
  T* out;
  const T* in;
  const T* gain;
  const T* shift;  // or null
  i64 width;
  float epsilon;
};

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  const i64 first = i64(blockIdx.x) * p.width;
  const auto mean_of = [&](auto term) {
    float sum = 0.f;
    for (i64 i = threadIdx.x; i < p.width; i += kThreads) sum += term(to_float(p.in[first + i]));
    return block_reduce<kThreads>(sum, [](float a, float b) { return a + b; }) / float(p.width);
  };
  const float mean = mean_of([](float x) { return x; });
  const float factor = 1.f / sqrtf(mean_of([=](float x) { return (x - mean) * (x - mean); }) + p.epsilon);
  for (i64 i = threadIdx.x; i < p.width; i += kThreads) {
    const float normed = (to_float(p.in[first + i]) - mean) * factor;
    p.out[first + i] = from_float<T>(fmaf(normed, to_float(p.gain[i]), p.shift ? to_float(p.shift[i]) : 0.f));
  }
}
