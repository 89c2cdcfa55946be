// out = (code - zero point) * scale as T, for codes of BITS bits, SIGNED or not. A thread writes one element.
// If ID is defined, only the slices that ids name are written, and a bad id gives zeros.
#include "gather/ids.cuh"
#include "quantized/codes.cuh"

using T = ELEMENT;

constexpr int kThreads = 256;

struct Params {
  T* out;
  const u8* codes;
  const T* scales;
  const u8* zero_points;  // or null
  i64 count;
  i64 default_zero_point;
  // The codes are [outer, length, inner], and a block runs along the middle axis.
  i64 length, inner, block;
  i64 outer_stride, block_stride, inner_stride;  // of the scales
  i64 zero_point_outer_stride;                   // their other strides are those of the scales
#ifdef ID
  // The codes are also [any, rows, row_size], and ids pick rows.
  const ID* ids;
  i64 id_count, rows, row_size;
  Checker checker;
#endif
};

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  const i64 position = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (position >= p.count) return;
  i64 source = position;
#ifdef ID
  const i64 slice = position / p.row_size;
  const i64 row = checked_row(p.ids[slice % p.id_count], p.rows, p.checker);
  if (row < 0) {
    p.out[position] = from_float<T>(0.f);
    return;
  }
  source = (slice / p.id_count * p.rows + row) * p.row_size + position % p.row_size;
#endif
  const i64 line = source / p.inner, outer = line / p.length;
  const i64 within = line % p.length / p.block * p.block_stride + source % p.inner * p.inner_stride;
  const int zero_point = p.zero_points
                             ? code_at<BITS, SIGNED>(p.zero_points, outer * p.zero_point_outer_stride + within)
                             : int(p.default_zero_point);
  const float scale = to_float(p.scales[outer * p.outer_stride + within]);
  p.out[position] = from_float<T>(float(code_at<BITS, SIGNED>(p.codes, source) - zero_point) * scale);
}
