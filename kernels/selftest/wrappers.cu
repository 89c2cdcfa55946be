// Small uses of each PTX wrapper. The same tests run them on the emulator and on a GPU, to hold the twins to the truth.
//
// CASE names the function to run. T is f16 or bf16.
#include "ptx/bulk.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"

struct Params {
  const u32* in;
  u32* out;
  u32 count;
};

// Three words in, nine out.
DEVICE void arithmetic(const Params& p) {
  const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
  const u32 a = p.in[3 * i], b = p.in[3 * i + 1], c = p.in[3 * i + 2];
  u32* out = p.out + 9 * i;
  out[0] = fma_pair<T>(a, b, c);
  out[1] = multiply_pair<T>(a, b);
  out[2] = pack_pair<T>(float_of(a), float_of(b));
  out[3] = from_float<T>(float_of(c)).bits;
  out[4] = pack_pair<T>(to_float(T{u16(a)}), to_float(T{u16(b)}));
  out[5] = spread_half<0>(a);
  out[6] = spread_half<1>(a);
  out[7] = mask_and_set(a, b, c);
  out[8] = pick_bytes(a, b, c & 0x7777);
}

DEVICE void approximations(const Params& p) {
  const float x = float_of(p.in[threadIdx.x]);
  const float results[] = {fast_exp2(-x), fast_reciprocal(x), fast_rsqrt(x), erff(x)};
  for (int i = 0; i < 4; ++i) p.out[4 * threadIdx.x + i] = bits_of(results[i]);
}

// Multiplies a (16 x 16, by rows) and b (16 x 8, by columns, then by rows) into c (16 x 8, by rows), once for each b.
DEVICE void product(const Params& p) {
  const int lane = threadIdx.x, g = lane / 4, t = lane % 4;
  Vector* rows = reinterpret_cast<Vector*>(shared_memory());
  for (int i = lane; i < 96; i += kWarp) copy_async_if(i < 64, rows + i % 64, p.in + 4 * smaller(i, 63));
  commit_copies();
  await_copies<0>();
  sync_warp();
  u32 a[4], b[2][4];
  load_matrices(a, rows + lane % 16 * 2 + lane / 16);
  load_matrices(b[0], rows + 32 + lane % 8 * 2 + lane / 8 % 2);
  load_matrices_transposed(b[1], rows + 48 + lane % 16);
  for (int form = 0; form < 2; ++form) {
    const auto place = [&](int i) { return (g + i / 2 * 8) * 8 + 2 * t + i % 2; };
    float c[4];
    for (int i = 0; i < 4; ++i) c[i] = float_of(p.in[256 + place(i)]);
    mma<T>(c, a, b[form][2 * form], b[form][2 * form + 1]);
    for (int i = 0; i < 4; ++i) p.out[128 * form + place(i)] = bits_of(c[i]);
  }
}

// Each warp sums its inputs and each block its warps. The last block to finish adds the blocks' sums to `count`.
// Out: the total, the ticket counter, then one sum for each block.
DEVICE void total(const Params& p) {
  const u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const u32 blocks = gridDim.x * gridDim.y * gridDim.z;
  u32* sums = reinterpret_cast<u32*>(shared_memory());
  u64 wide = u64(p.in[block * blockDim.x + threadIdx.x]) << 24;
  for (int distance = 16; distance; distance /= 2) wide += shuffle_xor(wide, distance);
  const u32 sum = shuffle(threadIdx.x % kWarp == 7 ? u32(wide >> 24) : 0, 7);
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = sum;
  if (threadIdx.x % kWarp > 15) return;
  sync_block();
  if (threadIdx.x) return;
  p.out[2 + block] = 0;
  for (u32 warp = 0; warp < blockDim.x / kWarp; ++warp) atomic_add(p.out + 2 + block, sums[warp]);
  if (take_ticket(p.out + 1, blocks - 1) != blocks - 1) return;
  p.out[0] = p.count;
  for (u32 i = 0; i < blocks; ++i) p.out[0] += p.out[2 + i];
  if (atomic_exchange(p.out + 1, 0)) p.out[0] = 0;
}

DEVICE void increment(const Params& p) { p.out[blockIdx.x] = p.in[blockIdx.x] + p.count; }

// One warp streams `count` tiles of 128 words through a ring of three, and pads them with one tile of zeros.
DEVICE void ring(const Params& p) {
  Vector* slots = reinterpret_cast<Vector*>(shared_memory()) + threadIdx.x;
  for (u32 tile = 0; tile < p.count + 3; ++tile) {
    copy_async(slots + tile % 3 * 32, p.in + tile * 128 + threadIdx.x * 4, tile < p.count);
    commit_copies();
    await_copies<2>();
    if (tile >= 2) reinterpret_cast<Vector*>(p.out)[(tile - 2) * 32 + threadIdx.x] = slots[(tile - 2) % 3 * 32];
  }
  await_copies<0>();
}

#if NIBBLE_ARCH >= 90
// One thread streams `count` tiles of 64 words through a ring of two to the next two warps.
DEVICE void pipeline(const Params& p) {
  u32* slots = reinterpret_cast<u32*>(shared_memory());
  Barrier *full = reinterpret_cast<Barrier*>(slots + 128), *empty = full + 2;
  if (threadIdx.x < 2) {
    barrier_init(full + threadIdx.x, 1);
    barrier_init(empty + threadIdx.x, 64);
    fence_async();
  }
  sync_block();
  for (u32 tile = 0; tile < p.count; ++tile) {
    const u32 slot = tile % 2, parity = tile / 2 % 2;
    if (threadIdx.x == 0) {
      barrier_await(empty + slot, parity ^ 1);
      barrier_arrive_expecting(full + slot, 256);
      for (u32 i = 0; i < 64; i += 32) {
        copy_bulk(slots + 64 * slot + i, p.in + 64 * tile + i, 128, full + slot, streaming_policy());
      }
    } else if (threadIdx.x >= kWarp) {
      barrier_await(full + slot, parity);
      p.out[(blockIdx.x * p.count + tile) * 64 + threadIdx.x - kWarp] = slots[64 * slot + threadIdx.x - kWarp];
      barrier_arrive(empty + slot);
    }
  }
}
#endif

NIBBLE_KERNEL(256, 1) {
  release_next();
  await_previous();
  CASE(p);
}
