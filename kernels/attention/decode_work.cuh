// How decode attention is dealt to a fixed grid, whatever the lengths are.
//
// A column is one query head of one token. A query tile is up to kColumns columns that share a KV head, so that head is
// read once for all of them. The keys that it sees are cut into chunks, each with a softmax of its own, which go in
// turn to the query tile's `splits` tasks. Block b takes tasks b, b + blocks, and so on. With 2 query tiles and 3
// splits:
//
//   task         0        1        2        3        4        5
//   query tile   0        1        0        1        0        1
//   chunks       0, 3..   0, 3..   1, 4..   1, 4..   2, 5..   2, 5..
//
// A ragged step has its tasks listed instead (paged_work.cu).
#pragma once

#include "attention/paged_work.cuh"
#include "attention/softmax.cuh"

namespace attention {

template <bool kPaged>
struct ScheduleOf {
  int column_groups;  // query tiles of one KV head of one sequence
  int splits;
  int chunk_tiles;  // a fixed length, at absolute rows; or 0 for one chunk a task, whose length follows the sequence's
  int merge_spacing;  // between the first partial results of two merges, in chunks
  int holds_place;    // whether a block without work must stay for a while, as in the chain
};

template <>
struct ScheduleOf<true> {
  const DecodeTask* tasks;
  int chunk_tiles, merge_spacing, holds_place;
};

template <class V>
using Schedule = ScheduleOf<kIsPaged<V>>;

// Up to this many tiles of keys one block is quicker than a merge between blocks (tuning/tracks/attention-split.toml).
constexpr int kUnsplitTiles = 2;

// The chunk that a block is at.
template <class V, bool kPaged = kIsPaged<V>>
struct Cursor {
  static constexpr int most_columns = V::kColumns;
  int task, query_tile, sequence, kv_head, first_column;
  Span span;
  Range seen;  // tiles of keys that the query tile sees
  int chunks, chunk;
  Range tiles;  // what is left of the chunk

  Cursor() = default;
  DEVICE Cursor(const Problem<V>& problem, const Schedule<V>& schedule) : task(blockIdx.x) {
    settle(problem, schedule);
  }

  DEVICE bool done() const { return task < 0; }
  // Which counter and partial results the query tile's chunks meet in.
  DEVICE int merge() const { return query_tile; }

  DEVICE void next_chunk(const Problem<V>& problem, const Schedule<V>& schedule) {
    if (V::kFused && !V::kIsPhase && schedule.splits == 1 && schedule.column_groups == 1 && !schedule.chunk_tiles)
      return next_head(problem);
    chunk += schedule.splits;
    if (chunk < chunks) return open_chunk(schedule);
    task += gridDim.x;
    settle(problem, schedule);
  }

 private:
  // The same where each task is all keys of a KV head, for one token. A large batch has several tasks a block, and the
  // divisions of `settle` would take a quarter of their instructions.
  DEVICE void next_head(const Problem<V>& problem) {
    query_tile = task += gridDim.x;
    if (task >= problem.batch * problem.kv_heads) return void(task = -1);
    sequence = u32(task) / problem.kv_heads, kv_head = task - sequence * problem.kv_heads;
    span = in_global(problem.spans)[sequence];
    seen = visible_tiles(problem, span, 0, 0);
    seen.end = larger(seen.end, seen.begin + 1);
    tiles = seen;
  }

  DEVICE void open_chunk(const Schedule<V>& schedule) {
    if (const int length = schedule.chunk_tiles) {
      const int begin = (seen.begin / length + chunk) * length;
      tiles = {larger(begin, seen.begin), smaller(begin + length, seen.end)};
    } else {
      const Range part = share(seen.size(), chunks, chunk);
      tiles = {seen.begin + part.begin, seen.begin + part.end};
    }
  }

  // Finds the first task from here on that has a chunk. A query tile that sees nothing gets one masked tile of keys, so
  // that its output is written.
  DEVICE void settle(const Problem<V>& problem, const Schedule<V>& schedule) {
    const int query_tiles = problem.batch * problem.kv_heads * schedule.column_groups;
    for (; task < query_tiles * schedule.splits; task += gridDim.x) {
      query_tile = task % query_tiles, chunk = task / query_tiles;
      first_column = query_tile % schedule.column_groups * V::kColumns;
      kv_head = query_tile / schedule.column_groups % problem.kv_heads;
      sequence = query_tile / schedule.column_groups / problem.kv_heads;
      span = in_global(problem.spans)[sequence];
      const int last_token = smaller((first_column + V::kColumns - 1) / problem.group, problem.tokens - 1);
      seen = visible_tiles(problem, span, first_column / problem.group, last_token);
      seen.end = larger(seen.end, seen.begin + 1);
      if (const int length = schedule.chunk_tiles) {
        chunks = ceil_div(seen.end, length) - seen.begin / length;
      } else {
        chunks = seen.size() <= kUnsplitTiles ? 1 : smaller(seen.size(), schedule.splits);
      }
      if (chunk < chunks) return open_chunk(schedule);
    }
    task = -1;
  }
};

template <class V>
struct Cursor<V, true> {
  int sequence, kv_head, first_column, most_columns;
  RaggedSpan span;
  int chunks, chunk;
  Range tiles;

  Cursor() = default;
  DEVICE Cursor(const Problem<V>&, const Schedule<V>& schedule) { open_task(schedule, blockIdx.x); }

  DEVICE bool done() const { return chunks == 0; }
  DEVICE int merge() const { return merge_; }

  DEVICE void next_chunk(const Problem<V>&, const Schedule<V>& schedule) {
    if (tiles.end < end_) {
      tiles = {tiles.end, smaller(tiles.end + schedule.chunk_tiles, end_)}, ++chunk;
    } else if (next_ >= 0) {
      open_task(schedule, next_);
    } else {
      chunks = 0;
    }
  }

 private:
  DEVICE void open_task(const Schedule<V>& schedule, int index) {
    const DecodeTask task = in_global(schedule.tasks)[index];
    span = task.span, sequence = span.sequence, kv_head = task.kv_head, first_column = task.first_column;
    most_columns = task.most_columns, chunks = task.chunks, chunk = task.chunk, tiles = task.tiles;
    end_ = tiles.end, merge_ = task.merge, next_ = task.next;
    // The fixed length is a power of two.
    if (schedule.chunk_tiles) tiles.end = smaller((tiles.begin | (schedule.chunk_tiles - 1)) + 1, end_);
  }

  int end_, merge_, next_;
};

// The columns that the cursor's query tile really has.
template <class V>
DEVICE int columns_of(const Problem<V>& problem, const Cursor<V>& at) {
  return smaller(V::kColumns <= 8 ? V::kColumns : at.most_columns,
                 problem.tokens_of(at.span) * problem.group - at.first_column);
}

// A column's token and query head.
template <class V>
struct Column {
  int token, head;

  DEVICE Column(const Problem<V>& problem, const Cursor<V>& at, int index) {
    const int column = at.first_column + index;
    token = V::kFused && V::kTokens == 1 ? 0 : column / problem.group;
    head = at.kv_head * problem.group + column - token * problem.group;
  }
  // Of its token in the inputs and the output.
  DEVICE i64 row(const Problem<V>& problem, const Cursor<V>& at) const {
    return problem.token_row(at.sequence, at.span, token);
  }
  // Of its first channel in the output.
  DEVICE i64 offset(const Problem<V>& problem, const Cursor<V>& at) const {
    return (row(problem, at) * problem.heads() + head) * V::kHead;
  }
};

// The output rows after the last sequence's, which only a ragged step has. They get zeros.
template <class V>
class Padding {
 public:
  // An early read.
  DEVICE explicit Padding(const Problem<V>& problem) {
    if constexpr (kIsPaged<V>) first_token_ = in_global(problem.spans)[problem.batch].first_token;
  }

  // Every row, of any step.
  DEVICE static Padding everything() { return Padding(); }

  // All blocks call this, after their wait.
  DEVICE void clear(const Problem<V>& problem, typename V::T* y) const {
    clear(problem, y, [](Vector* at) { *at = Vector{}; });
  }
  template <class Zero>
  DEVICE void clear(const Problem<V>& problem, typename V::T* y, Zero zero) const {
    if (first_token_ < 0) return;
    const int width = problem.heads() * (V::kHead / 8);
    for (int row = first_token_ + blockIdx.x; row < problem.all_tokens(); row += gridDim.x)
      for (int i = threadIdx.x; i < width; i += block_threads())
        zero(reinterpret_cast<Vector*>(y) + i64(row) * width + i);
  }

 private:
  DEVICE Padding() : first_token_(0) {}

  int first_token_ = -1;
};

}  // namespace attention
