// Host twin of ptx/coherent.cuh.
#pragma once

#include "common/kernel.cuh"

template <class V>
DEVICE V load_coherent(const V* from) {
  return *from;
}

DEVICE Vector load_coherent_if(bool valid, const Vector* from, Vector value = {}) { return valid ? *from : value; }

template <class V>
DEVICE void store_coherent(V* to, V value) {
  *to = value;
}

// Lets other threads and blocks run. The tries are used up when none of those can go on.
DEVICE bool polls_again(bool lacks, int& tries_left, u32 line = __builtin_LINE()) {
  if (tries_left <= 0) return false;
  // The first look of a wait may be an old one, so only a later one counts as in vain. An odd count marks the first.
  const bool is_first = tries_left % 2;
  tries_left = lacks ? 2 : 1;
  if (!lacks || is_first) return lacks;
  host::stop(host::kPoll, line);
  if (host::thread()->block->timed_out) tries_left = 0;
  return tries_left > 0;
}

DEVICE bool polls_for_any(bool lacks, bool has_some, int& tries_left, u32 line = __builtin_LINE()) {
  return polls_again(lacks && !has_some, tries_left, line);
}
