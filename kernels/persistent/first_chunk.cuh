// What the workers do first in an attention phase, on a cache of floats or a packed one.
#pragma once

#include "attention/decode_work.cuh"
#include "persistent/exchange.cuh"

namespace attention {

// Sends zeros for the rows that no block will compute, and brings the warp's `start` up to date. Returns false after a
// fault: the cache then stays as it is, but the next phase still waits for every row.
template <class Record, class V>
DEVICE bool find_first_chunk(const Record& record, Cursor<V>& start, bool faulted, int lane) {
  const auto& p = record.decode;
  const auto zero = [](Vector* at) { Exchange::send(at, Vector{}); };
  if (faulted) return Padding<V>::everything().clear(p.problem, p.y, zero), false;
  Padding<V>(p.problem).clear(p.problem, p.y, zero);
  if (!record.as_before) {
    const Cursor<V> found(p.problem, p.schedule);
    sync_warp();
    if (lane == 0) start = found;
    sync_warp();
  }
  return true;
}

}  // namespace attention
