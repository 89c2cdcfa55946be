// How decode attention is dealt to a fixed grid, whatever the lengths are. Parameters: COLUMNS; FUSED: there is
// one token, which the kernel also appends.
//
// A column is one query head of one token. A unit is up to COLUMNS columns that share a KV head, so it reads that head
// once. Its keys are cut into chunks of tiles, which go to the unit's `splits` seats in turn; blocks take seats in
// turn.
#pragma once

#include "attention/softmax.cuh"

constexpr int kColumns = COLUMNS;
constexpr bool kFused = FUSED;

struct Schedule {
  int column_groups, splits;
  int chunk_tiles;  // fixed, at absolute rows; or 0 for one chunk a seat, whose length follows the sequence's
  int most_chunks;  // of one unit, as scratch is laid out
};

// Up to here one block is quicker than a merge between blocks.
constexpr int kUnsplitTiles = 2;

// A place in one block's sequence of tiles.
struct Cursor {
  int seat, unit, sequence, kv_head, first_column;
  Span span;
  Range seen;  // tiles that the unit sees
  int chunks, chunk;
  Range tiles;  // what is left of the chunk

  DEVICE Cursor(const Problem& problem, const Schedule& schedule) : seat(blockIdx.x) { settle(problem, schedule); }

  DEVICE bool done() const { return seat < 0; }

  DEVICE void next_chunk(const Problem& problem, const Schedule& schedule) {
    chunk += schedule.splits;
    if (chunk < chunks) return open_chunk(schedule);
    seat += gridDim.x;
    settle(problem, schedule);
  }

 private:
  DEVICE void open_chunk(const Schedule& schedule) {
    if (const int length = schedule.chunk_tiles) {
      const int begin = (seen.begin / length + chunk) * length;
      tiles = {larger(begin, seen.begin), smaller(begin + length, seen.end)};
    } else {
      const Range part = share(seen.size(), chunks, chunk);
      tiles = {seen.begin + part.begin, seen.begin + part.end};
    }
  }

  // Finds the first seat from here on that has work. Split 0 always has: a unit that sees nothing gets a masked tile.
  DEVICE void settle(const Problem& problem, const Schedule& schedule) {
    const int units = problem.batch * problem.kv_heads * schedule.column_groups;
    for (; seat < units * schedule.splits; seat += gridDim.x) {
      unit = seat % units, chunk = seat / units;
      first_column = unit % schedule.column_groups * kColumns;
      kv_head = unit / schedule.column_groups % problem.kv_heads;
      sequence = unit / schedule.column_groups / problem.kv_heads;
      span = problem.spans[sequence];
      const int last_token = smaller((first_column + kColumns - 1) / problem.group, problem.tokens - 1);
      seen = visible_tiles(problem, span, first_column / problem.group, last_token);
      seen.end = larger(seen.end, seen.begin + 1);
      if (const int length = schedule.chunk_tiles) {
        chunks = ceil_div(seen.end, length) - seen.begin / length;
      } else {
        chunks = seen.size() <= kUnsplitTiles ? 1 : smaller(seen.size(), schedule.splits);
      }
      if (chunk < chunks) return open_chunk(schedule);
    }
    seat = -1;
  }
};

DEVICE int columns_of(const Problem& problem, const Cursor& at) {
  return smaller(kColumns, problem.tokens * problem.group - at.first_column);
}

// A column's token and query head.
struct Column {
  int token, head;

  DEVICE Column(const Problem& problem, const Cursor& at, int index) {
    const int column = at.first_column + index;
    token = kFused ? 0 : column / problem.group;
    head = at.kv_head * problem.group + column - token * problem.group;
  }
  DEVICE i64 row(const Problem& problem, const Cursor& at) const { return i64(at.sequence) * problem.tokens + token; }
  // Of its first channel in the output.
  DEVICE i64 offset(const Problem& problem, const Cursor& at) const {
    return (row(problem, at) * problem.heads() + head) * kHead;
  }
};
