// The work lists of a ragged step, which paged_work.cu makes on the device so that no launch depends on the lengths.
#pragma once

#include "attention/span.cuh"
#include "common/slices.cuh"

namespace attention {

// One block's share of one query tile's keys (decode_work.cuh). Block b begins with task b.
struct alignas(16) DecodeTask {
  RaggedSpan span;
  int kv_head, first_column, most_columns;
  int chunk, chunks;  // the task's first, and all of the query tile's; a block without work has none
  Range tiles;
  int merge;  // which counter and partial results the query tile's chunks meet in
  int next;   // the block's next task, or -1
};

// Consecutive queries of a sequence, which a prefill block takes for one head. The list has those with the most keys
// first, and is filled up with runs whose `first_token` is -1.
struct QueryRun {
  RaggedSpan span;
  int first_token;  // counted within the sequence
  int keys;
};

static_assert(sizeof(DecodeTask) == 64 && sizeof(QueryRun) == 32, "the host sizes the lists");

}  // namespace attention
