// Kernels that are wrong on purpose, for the tests of the emulator's guards. CASE names the function to run.
#include "ptx/bulk.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"

struct Params {
  const u32* in;
  u32* out;
  u32 count;
};

DEVICE u32* words() { return reinterpret_cast<u32*>(shared_memory()); }
DEVICE Barrier* barrier() { return reinterpret_cast<Barrier*>(words() + 32); }

DEVICE void write_global(const Params& p) { p.out[i32(p.count)] = 1; }
DEVICE void write_shared(const Params& p) { words()[i32(p.count)] = 1; }
DEVICE void divide(const Params& p) { p.out[0] = p.in[0] / p.count; }
DEVICE void load_vector(const Params& p) { p.out[0] = reinterpret_cast<const Vector*>(p.in + p.count)->word[0]; }
DEVICE void copy_from(const Params& p) { copy_async(words(), p.in + p.count); }
DEVICE void copy_to(const Params& p) { copy_async(words() + p.count, p.in); }

DEVICE void load_rows(const Params& p) {
  u32 m[4];
  load_matrices(m, words() + p.count);
}

DEVICE void read_fresh_shared(const Params& p) {
  if (threadIdx.x) return;
  p.out[blockIdx.x] = words()[0];
  words()[0] = 0;
}

DEVICE void skip_barrier(const Params& p) {
  if (threadIdx.x == 0) words()[0] = 5;
  if (threadIdx.x == p.count) p.out[blockIdx.x] = words()[0];
}

DEVICE void read_copy_early(const Params& p) {
  if (threadIdx.x) return;
  words()[0] = 0;
  copy_async(words(), p.in);
  await_copies<0>();
  p.out[0] = words()[0];
  commit_copies();
  await_copies<1>();
  p.out[1] = words()[0];
  await_copies<0>();
  p.out[2] = words()[0];
}

DEVICE void shuffle_apart(const Params& p) {
  if (threadIdx.x < 8) p.out[0] = shuffle(1, 0);
  if (p.count) p.out[1] = shuffle(2, 0);
}

#if NIBBLE_ARCH >= 90
// Copies 16 bytes and expects `count`.
DEVICE void leave_bulk_copy(const Params& p) {
  if (threadIdx.x) return;
  words()[0] = 0;
  barrier_init(barrier(), 1);
  barrier_arrive_expecting(barrier(), p.count);
  copy_bulk(words(), p.in, 16, barrier(), 0);
}

DEVICE void read_bulk_early(const Params& p) {
  if (threadIdx.x) return;
  leave_bulk_copy(p);
  p.out[0] = words()[0];
  barrier_await(barrier(), 0);
  p.out[1] = words()[0];
}

DEVICE void skip_init(const Params&) { barrier_arrive(barrier()); }
#endif

NIBBLE_KERNEL(64, 1) {
  if (blockIdx.y == 0) await_previous();
  CASE(p);
}
