// Codes as ONNX packs them: lowest bits first.
#pragma once

#include "common/kernel.cuh"

template <int kBits, bool kSigned = false>
DEVICE int code_at(const u8* codes, i64 index) {
  constexpr int kPerByte = 8 / kBits, kSign = kSigned ? 1 << (kBits - 1) : 0;
  const int code = codes[u64(index) / kPerByte] >> (u32(index) % kPerByte * kBits) & ((1 << kBits) - 1);
  return (code ^ kSign) - kSign;
}
