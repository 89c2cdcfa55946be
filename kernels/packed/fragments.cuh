// Turns codes in shared memory into pairs of fp16 values for the tensor cores, whatever T is.
//
// A piece is the codes whose low bits fill one word. Two neighbouring turbo codes index a table of pairs, and a q8 code
// becomes the mantissa of a float.
#pragma once

#include "packed/format.cuh"
#include "ptx/table.cuh"

namespace packed {

template <class F>
constexpr int kPieceCodes = 32 / F::kLowBits;
template <class F>
constexpr int kTableEntries = F::kTurbo ? 1 << 2 * F::kBits : 0;

// An index holds the low bits of both codes, and above them their top bits. `threads` threads share the work.
template <class F>
DEVICE void fill_table(TableEntry* table, u32 thread, u32 threads) {
  constexpr int kCopies = sizeof(TableEntry) / sizeof(Vector);
#pragma unroll 1
  for (int index = thread; index < kTableEntries<F>; index += threads) {
    const auto value = [&](int which) {
      const int top = F::kBits == 3 ? index >> (4 + which) & 1 : 0;
      return F::value((index >> which * F::kLowBits & ((1 << F::kLowBits) - 1)) | top << 2);
    };
    const u32 pair = pack_pair<f16>(value(0), value(1));
    // Neighbouring threads start in different banks.
#pragma unroll
    for (int i = 0; i < kCopies; ++i) table[index].copies[(thread ^ i) % kCopies] = {{pair, pair, pair, pair}};
  }
}

// The values of kCodes codes, a piece or half of one, in the order of their channels.
template <class F, int kCodes = kPieceCodes<F>>
struct Piece {
  u32 pairs[kCodes / 2];

  // `index` counts in units of kCodes. `table` is as `look_up` takes it.
  DEVICE Piece(const u8* row, int index, u32 table) {
    const u32 low = load<kCodes * F::kLowBits>(row + F::kHeader, index);
    if constexpr (F::kBits == 8) {
      constexpr u32 kOne = 0x3c003c00, kOffset = 0xe480e480;  // a code in the mantissa of 1024, less 1152
      pairs[0] = fma_pair<f16>(pick_bytes(low, 0x64, 0x4140), kOne, kOffset);
      pairs[1] = fma_pair<f16>(pick_bytes(low, 0x64, 0x4342), kOne, kOffset);
    } else if constexpr (F::kBits == 4) {
      look_up_bytes<0, 1>(table, low);
    } else {
      u32 top = 0;
      if constexpr (F::kBits == 3) {
        // Each byte gets the top bits of its four codes into its upper half.
        const u32 bits = load<kCodes>(row + F::kTopBitsAt, index);
        top = pick_bytes(bits << 4, bits, 0x5140);
      }
      look_up_bytes<0, 2>(table, mask_and_set(low, 0x0f0f0f0f, top & 0x30303030));
      look_up_bytes<1, 2>(table, mask_and_set(low >> 4, 0x0f0f0f0f, top >> 2 & 0x30303030));
    }
  }

 private:
  template <int kBits>
  DEVICE static u32 load(const u8* field, int index) {
    const u16* halves = reinterpret_cast<const u16*>(field);
    if constexpr (kBits == 8) return field[index];
    if constexpr (kBits == 16) return halves[index];
    if constexpr (F::kHeader == 4) return reinterpret_cast<const u32*>(field)[index];
    return pick_bytes(halves[2 * index], halves[2 * index + 1], 0x5410);
  }

  template <int kFirst, int kStride, int kByte = 0>
  DEVICE void look_up_bytes(u32 table, u32 indices) {
    if constexpr (kFirst + kByte * kStride < kCodes / 2) {
      pairs[kFirst + kByte * kStride] = look_up<kByte>(table, indices);
      look_up_bytes<kFirst, kStride, kByte + 1>(table, indices);
    }
  }
};

}  // namespace packed
