// The one variant of a kernel file, made of the file's compile-time parameters. A kernel is given the groups that it
// uses.
//
// ELEMENT, HEAD                the float type; the head size, a multiple of 8
// LAYOUT, CODE                 of the cache, unless it is contiguous and holds floats (problem.cuh, codes.cuh)
// QK_NORM, ROTARY, INTERLEAVED what is done to a query or key before it is used (head.cuh)
// GATED, SECTIONS_INTERLEAVED  the same for a hybrid's gated attention (gated_head.cuh)
// KEYS, SOFTCAP, BIASED        the keys in a tile; whether scores are capped; whether they gain a bias (softmax.cuh)
// LAG                          the newest keys that a query does not see, its own included; 0 unless given
// REPORTS                      whether a prefill kernel also writes each softmax's maximum and total
// COLUMNS, FUSED, FOLDED       of the decode kernels (decode.cuh)
// SEQUENCE_TOKENS              the most tokens of a sequence with FUSED; 1 unless given
#pragma once

#include "attention/head.cuh"
#ifdef GATED
#include "attention/gated_head.cuh"
#endif

#ifndef LAYOUT
#define LAYOUT Contiguous
#endif
#ifndef BIASED
#define BIASED false
#endif
#ifndef FOLDED
#define FOLDED false
#endif
#ifndef SEQUENCE_TOKENS
#define SEQUENCE_TOKENS 1
#endif
#ifndef LAG
#define LAG 0
#endif
#ifndef REPORTS
#define REPORTS false
#endif
#ifndef CODE
#define CODE None
#endif

using T = ELEMENT;
constexpr int kHead = HEAD;

struct Variant {
  using T = ::T;
  static constexpr int kHead = ::kHead;
  static constexpr auto kLayout = attention::Layout::LAYOUT;
  static constexpr auto kCode = attention::Code::CODE;
  static constexpr int kLag = LAG;
  static constexpr bool kReports = REPORTS;
#if defined(GATED)
  using Head = attention::GatedHead<T, kHead, ROTARY, SECTIONS_INTERLEAVED, GATED>;
#elif defined(ROTARY)
  using Head = attention::PlainHead<T, kHead, QK_NORM, ROTARY, INTERLEAVED>;
#endif
#ifdef SOFTCAP
  static constexpr int kKeys = KEYS;
  static constexpr bool kSoftcap = SOFTCAP, kBiased = BIASED;
#endif
#ifdef FUSED
  static constexpr int kColumns = COLUMNS, kTokens = SEQUENCE_TOKENS;
  static constexpr bool kFused = FUSED, kFolded = FOLDED;
  // A phase of the one-kernel step has registers to spare, and its latency holds up every block.
  static constexpr bool kIsPhase = false;
  static constexpr int kTilesAtOnce = 1;
#endif
};

using namespace attention;
