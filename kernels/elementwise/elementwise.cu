// out = FORMULA(inputs), for INPUTS (0 to 3) strided, broadcast inputs of types IN0 to IN2 and an output of type OUT.
//
// Floats are computed in fp32 and rounded once, integers in 64 bits. A thread takes eight neighbours on the innermost
// axis, as whole vectors wherever an operand is contiguous and aligned there.
#include "common/axes.cuh"
#include "common/chunk.cuh"
#include "elementwise/formulas.cuh"

constexpr int kThreads = 128;

struct Params {
  OUT* out;
#if INPUTS > 0
  const IN0* in0;
#endif
#if INPUTS > 1
  const IN1* in1;
#endif
#if INPUTS > 2
  const IN2* in2;
#endif
  i64 chunks;
  i64 width;              // of the innermost axis, in elements
  Axes<1 + INPUTS> axes;  // the innermost size counts chunks
  Formulas formulas;
};

template <class... V>
DEVICE Chunk<OUT> evaluate(const Formulas& formulas, const Chunk<V>&... inputs) {
  Chunk<OUT> result;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) result.at[i] = narrow<OUT>(formulas.FORMULA(widen(inputs.at[i])...));
  return result;
}

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  const i64 position = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (position >= p.chunks) return;
  i64 offsets[1 + INPUTS];
  const int count = int(smaller<i64>(kChunk, p.width - p.axes.locate(position, offsets, kChunk)));

#define LOAD(n) load_chunk(p.in##n + offsets[n + 1], p.axes.strides[n + 1][0], count)
#if INPUTS == 0
  const Chunk<OUT> result = evaluate(p.formulas);
#elif INPUTS == 1
  const Chunk<OUT> result = evaluate(p.formulas, LOAD(0));
#elif INPUTS == 2
  const Chunk<OUT> result = evaluate(p.formulas, LOAD(0), LOAD(1));
#else
  const Chunk<OUT> result = evaluate(p.formulas, LOAD(0), LOAD(1), LOAD(2));
#endif
  store_chunk(p.out + offsets[0], p.axes.strides[0][0], count, result);
}
