// Makes a ragged step's work lists (paged_work.cuh), once for all layers that are alike. One block.
//
// A sequence with up to `most_short` tokens goes to the decode kernel, and any other to the prefill kernel. For decode
// the keys of a query tile are pieces: tiles of keys, or whole chunks where those lie at fixed rows. They are dealt in
// one of three ways:
//
//   apart     With few query tiles, each gets blocks of its own, as many as its share of the pieces. If that would
//             leave half of the blocks idle, query tiles of 16 columns are halved, which changes no sum.
//   in line   Otherwise all pieces are laid end to end, and each block takes an equal stretch. Only a query tile that
//             lies across the end of a stretch needs a merge, and one long sequence among short ones delays no block:
//
//               query tiles  |--0--|-1-|---------2---------|-3-|-4-|
//               blocks       |     0      |     1      |     2     |
//
//   whole     Where no merge may happen, query tiles go to the blocks in turn.
#include "attention/decode_work.cuh"
#include "common/fault.cuh"

using namespace attention;

struct Params {
  const RaggedSpan* spans;
  const Fault* fault;
  DecodeTask* tasks;  // one for each block, and then one for each query tile
  QueryRun* runs;     // `most_runs`, and as many again to sort from
  int sequences, kv_heads, group, window, causal;
  int most_short;
  int blocks, columns, tile_keys;  // of the decode kernel
  int chunk_tiles;                 // or 0 if chunks may end anywhere
  int whole;
  int run_tokens, most_runs;  // of the prefill kernel
};

constexpr int kWarps = 16, kThreads = kWarps * kWarp;

// In the line a tile of keys counts 2, and each query tile 1 more for loading its queries and writing its output.
constexpr int kTileCost = 2, kQueryTileCost = 1;

DEVICE int piece_tiles(const Params& p) { return larger(p.chunk_tiles, 1); }
DEVICE int piece_cost(const Params& p) { return piece_tiles(p) * kTileCost; }

// Sums over sequences.
struct Totals {
  i64 cost, pieces;
  int query_tiles, runs;
  int own_blocks;   // when dealt apart
  int most_pieces;  // that a block then has

  DEVICE void add(const Totals& other) {
    cost += other.cost, pieces += other.pieces, query_tiles += other.query_tiles, runs += other.runs;
    own_blocks += other.own_blocks, most_pieces = larger(most_pieces, other.most_pieces);
  }
};

// What follows from one sequence's span. All its query tiles count as seeing the same keys.
struct Sequence {
  RaggedSpan span;
  int tokens, columns, column_groups, runs;  // `columns` are those of a query tile
  Range seen;                                // tiles of keys
  int pieces;

  DEVICE Sequence(const Params& p, int index, int columns)
      : span(p.spans[index]), tokens(span.length - span.start), columns(columns) {
    column_groups = tokens <= p.most_short ? ceil_div(tokens * p.group, columns) : 0;
    runs = tokens <= p.most_short ? 0 : ceil_div(tokens, p.run_tokens);
    seen = tiles_seen(p, 0, tokens - 1);
    pieces = ceil_div(seen.end, piece_tiles(p)) - seen.begin / piece_tiles(p);
  }

  DEVICE Range keys_seen(const Params& p, int first_token, int last_token) const {
    const int end = p.causal ? smaller(span.start + last_token + 1, span.length) : span.length;
    return {larger(span.start + first_token + 1 - p.window, 0), end};
  }

  DEVICE Range tiles_seen(const Params& p, int first_token, int last_token) const {
    const Range keys = keys_seen(p, first_token, last_token);
    return {keys.begin / p.tile_keys, ceil_div(keys.end, p.tile_keys)};
  }

  // Of one query tile.
  DEVICE i64 cost(const Params& p) const { return i64(pieces) * piece_cost(p) + kQueryTileCost; }

  // The blocks of one query tile when they are dealt apart: one, and its share of those that are left.
  DEVICE int own_blocks(const Params& p, const Totals& all) const {
    if (seen.size() <= kUnsplitTiles || all.query_tiles > p.blocks || all.pieces == 0) return 1;
    return smaller<i64>(1 + i64(p.blocks - all.query_tiles) * pieces / all.pieces, pieces);
  }

  // `own_blocks` and `most_pieces` are right only once `all` has the other sums.
  DEVICE Totals totals(const Params& p, const Totals& all) const {
    const int count = column_groups * p.kv_heads, each = count ? own_blocks(p, all) : 1;
    return {count * cost(p), i64(count) * pieces, count, runs, count * each, count ? ceil_div(pieces, each) : 0};
  }

  // Part `part` of `parts` of a query tile, which has these pieces.
  DEVICE DecodeTask task(const Params& p, int query_tile, int part, int parts, Range own, int merge, int next) const {
    const int length = piece_tiles(p), first = seen.begin / length;
    const Range tiles = {larger((first + own.begin) * length, seen.begin),
                         smaller((first + own.end) * length, seen.end)};
    const int kv_head = query_tile / column_groups, first_column = query_tile % column_groups * columns;
    const int chunk = p.chunk_tiles ? own.begin : part, chunks = p.chunk_tiles ? pieces : parts;
    return {span, kv_head, first_column, columns, chunk, chunks, tiles, merge, next};
  }
};

// In all three, `before` has the sums over the earlier sequences.
DEVICE void deal_apart(const Params& p, const Sequence& sequence, const Totals& before, const Totals& all, int lane) {
  const int parts = sequence.own_blocks(p, all);
  for (int i = lane; i < sequence.column_groups * p.kv_heads * parts; i += kWarp) {
    const int block = before.own_blocks + i, part = i % parts;
    p.tasks[block] = sequence.task(p, i / parts, part, parts, share(sequence.pieces, parts, part), block - part, -1);
  }
}

DEVICE void deal_in_line(const Params& p, const Sequence& sequence, const Totals& before, const Totals& all, int lane) {
  // A piece belongs to the block in whose stretch it begins.
  const i64 step = piece_cost(p), stretch = larger(ceil_div<i64>(all.cost, p.blocks), step);
  for (int i = lane; i < sequence.column_groups * p.kv_heads; i += kWarp) {
    const i64 begin = before.cost + i * sequence.cost(p), end = begin + sequence.cost(p);
    const int first = begin / stretch, last = (end - step - kQueryTileCost) / stretch;
    const bool follows = begin > 0 && begin - step - kQueryTileCost >= first * stretch;
    const bool is_followed = end < smaller(all.cost, (last + 1) * stretch);
    const int own_place = p.blocks + before.query_tiles + i;
    // Only one query tile leaves a block unfinished, and the others use that block's second merge one after another.
    const int merge = 2 * first + (first == last);
    Range own = {0, 0};
    for (int block = first; block <= last; ++block) {
      own = {own.end, block == last ? sequence.pieces : int(ceil_div((block + 1) * stretch - begin, step))};
      const int next = block == last && is_followed ? own_place + 1 : -1;
      p.tasks[block == first && follows ? own_place : block] =
          sequence.task(p, i, block - first, last - first + 1, own, merge, next);
    }
  }
}

DEVICE void deal_whole(const Params& p, const Sequence& sequence, const Totals& before, const Totals& all, int lane) {
  for (int i = lane; i < sequence.column_groups * p.kv_heads; i += kWarp) {
    const int place = before.query_tiles + i, next = place + p.blocks < all.query_tiles ? place + p.blocks : -1;
    DecodeTask task = sequence.task(p, i, 0, 1, {0, sequence.pieces}, 0, next);
    task.tiles = sequence.tiles_seen(p, task.first_column / p.group, (task.first_column + p.columns - 1) / p.group);
    p.tasks[place] = task;
  }
}

DEVICE void list_runs(const Params& p, const Sequence& sequence, const Totals& before, int lane) {
  for (int i = lane; i < sequence.runs; i += kWarp) {
    const int first = i * p.run_tokens, keys = sequence.keys_seen(p, first, first + p.run_tokens - 1).size();
    p.runs[p.most_runs + before.runs + i] = {sequence.span, first, keys};
  }
}

// A run's place is the number of those that come before it.
DEVICE void sort_runs(const Params& p, int count) {
  const QueryRun* listed = p.runs + p.most_runs;
  for (int i = threadIdx.x; i < p.most_runs; i += kThreads) {
    if (i >= count) {
      p.runs[i] = {{}, -1, 0};
      continue;
    }
    const QueryRun run = listed[i];
    int place = 0;
    for (int j = 0; j < count; ++j) place += listed[j].keys > run.keys || (listed[j].keys == run.keys && j < i);
    p.runs[place] = run;
  }
}

NIBBLE_SHARED_BYTES(kWarps * sizeof(Totals));

NIBBLE_KERNEL(kThreads, 1) {
  release_next();
  await_previous();
  if (p.fault->raised) return;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  for (int block = threadIdx.x; block < p.blocks; block += kThreads) p.tasks[block] = {};

  // Each warp has a range of the sequences. The second round adds what depends on the first one's sums.
  const Range own = share(p.sequences, kWarps, warp);
  Totals* by_warp = reinterpret_cast<Totals*>(shared_memory());
  Totals all = {}, before;
  int columns = p.columns;
#pragma unroll 1
  for (int round = 0; round < 2; ++round) {
    Totals sums = {};
    for (int index = own.begin + lane; index < own.end; index += kWarp)
      sums.add(Sequence(p, index, columns).totals(p, all));
#pragma unroll 1
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const auto other = [&](auto sum) { return shuffle_xor(sum, distance); };
      sums.add({other(sums.cost), other(sums.pieces), other(sums.query_tiles), other(sums.runs), other(sums.own_blocks),
                other(sums.most_pieces)});
    }
    if (lane == 0) by_warp[warp] = sums;
    sync_block();
    all = {};
    for (int other = 0; other < kWarps; ++other) {
      if (other == warp) before = all;
      all.add(by_warp[other]);
    }
    sync_block();
    // With these few pieces each has a block of its own either way, so the chunks stay the same. The rounds start anew.
    if (columns == 16 && !p.whole && 2 * (all.pieces + all.query_tiles) <= p.blocks) columns = 8, all = {}, round = -1;
  }

  // Apart, no block has two tasks and each query tile is merged once at most, which is worth a quarter more keys and
  // two tiles.
  const bool apart = all.query_tiles <= p.blocks &&
                     i64(all.most_pieces) * piece_cost(p) <= all.cost * 5 / (4 * p.blocks) + 2 * piece_cost(p);
  for (int index = own.begin; index < own.end; ++index) {
    const Sequence sequence(p, index, columns);
    if (sequence.tokens == 0) continue;
    if (p.whole) {
      deal_whole(p, sequence, before, all, lane);
    } else if (apart) {
      deal_apart(p, sequence, before, all, lane);
    } else {
      deal_in_line(p, sequence, before, all, lane);
    }
    list_runs(p, sequence, before, lane);
    before.add(sequence.totals(p, all));
  }
  sync_block();
  sort_runs(p, all.runs);
}
