// One projection of the experts on the weights as the model stores them, for the forms that the packed kernels do not
// take: fp32, scales of another type than the input's, and widths that 32 does not divide.
//
// Parameters: those of activation.cuh; ELEMENT; BITS; CODES; SCALE, the type of the scales.
//
// A block takes a group of up to 8 rows (group.cuh), and a warp one output of each. Lane l sums inputs l, l + 32, ...
// in fp32, and the lanes are added in a fixed tree.
#include "experts/activation.cuh"
#include "experts/group.cuh"
#include "quantized/stored.cuh"

using T = ELEMENT;

enum Codes { kFloats, kIntegers, kMxfp4, kNvfp4 };
constexpr Codes kCodes = CODES;

// The weight rows behind the outputs: output j has row `first + j * spacing`.
struct Part {
  Stored weights;
  const T* bias;  // [experts, rows], or null
  int first, spacing;
};

struct Params {
  Part gate, up;               // without a gate, `up` is unused
  const float* global_scales;  // by expert, or null
  Activation activation;
  const Group* groups;
  const int* sources;  // each row's row of x; null if that is the row itself
  const T* x;
  T* y;
  i64 x_stride, y_stride;
  int k, width;
};

constexpr int kWarps = 8, kGroupRows = 8;

// A float with this many bits of exponent and mantissa behind its sign, and no infinity.
template <int kExponent, int kMantissa>
DEVICE float small_float(u32 bits) {
  constexpr int kMagnitude = kExponent + kMantissa, kBias = (1 << (kExponent - 1)) - 1;
  const u32 moved = (bits >> kMagnitude) << 31 | (bits & ((1 << kMagnitude) - 1)) << (23 - kMantissa);
  return float_of(moved) * float_of((254 - kBias) << 23);
}

DEVICE float weight(const Stored& stored, int expert, int row, int input) {
  const u32 code = stored.code<BITS>(expert, row, input);
  const int block = input / stored.block;
  if constexpr (kCodes == kFloats) {
    return BITS == 32 ? float_of(code) : to_float(reinterpret_cast<const T&>(code));
  } else if constexpr (kCodes == kIntegers) {
    const int centered = int(code) - int(stored.zero_point<BITS>(expert, row, block));
    return centered * to_float(stored.scale<SCALE>(expert, row, block));
  } else {
    const u32 scale = stored.scale<u8>(expert, row, block);
    // An e8m0 scale is an fp32's exponent, except that 0 means 2^-127.
    return small_float<2, 1>(code) *
           (kCodes == kNvfp4 ? small_float<4, 3>(scale) : float_of(scale ? scale << 23 : 1 << 22));
  }
}

// Lane r gets the projection of the group's row r, with its bias.
DEVICE float project(const Params& p, const Part& part, const Group& group, int output, int lane) {
  const int row = part.first + output * part.spacing;
  const T* x[kGroupRows];
#pragma unroll
  for (int r = 0; r < kGroupRows; ++r) {
    const int at = group.first_row + smaller(r, group.rows - 1);
    x[r] = p.x + (p.sources ? p.sources[at] : at) * p.x_stride;
  }
  float sums[kGroupRows] = {};
  for (int input = lane; input < p.k; input += kWarp) {
    const float w = weight(part.weights, group.expert, row, input);
#pragma unroll
    for (int r = 0; r < kGroupRows; ++r) sums[r] = fmaf(w, to_float(x[r][input]), sums[r]);
  }
  float own = 0;
#pragma unroll
  for (int r = 0; r < kGroupRows; ++r) {
    const float sum = r < group.rows ? warp_sum(sums[r]) : 0;
    if (lane == r) own = sum;
  }
  const float bias = part.bias ? to_float(part.bias[i64(group.expert) * part.weights.rows + row]) : 0;
  return fmaf(own, p.global_scales ? p.global_scales[group.expert] : 1, bias);
}

NIBBLE_KERNEL(kWarps* kWarp, 1) {
  await_previous();
  release_next();
  const Group group = p.groups[blockIdx.x];
  const int lane = threadIdx.x % kWarp;
  for (int output = blockIdx.y * kWarps + threadIdx.x / kWarp; group.rows && output < p.width;
       output += gridDim.y * kWarps) {
    const float gate = project(p, p.gate, group, output, lane);
    const float y = kHasGate ? p.activation.of(gate, project(p, p.up, group, output, lane)) : p.activation.of(gate);
    if (lane < group.rows) p.y[(group.first_row + lane) * p.y_stride + output] = from_float<T>(y);
  }
}
