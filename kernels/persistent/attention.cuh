// Decode attention (attention/decode.cuh) as a phase. The runs of a tile of keys or values fill a few pieces of the
// ring.
#pragma once

#include "attention/decode.cuh"
#include "persistent/first_chunk.cuh"
#include "persistent/ring.cuh"

namespace attention {

template <class Variant>
class AttentionPhase {
  struct V : Variant {
    static constexpr bool kIsPhase = true;
    static constexpr int kTilesAtOnce = 2;
  };
  static_assert(V::kFused && kBulkCopies<V> && kDecodeWarps == kWorkerWarps);
  static constexpr int kRunRows = Tile<V>::kRunRows, kRunBytes = kRunRows * kRowBytes<V>;
  static constexpr int kTilePieces = kPiecesAtOnce, kPieceRuns = kTileRuns / kTilePieces;

  // In its piece. As in tile.cuh, each run starts in another bank.
  DEVICE static constexpr int run_offset(int run) { return run % kPieceRuns * kRunBytes + run * int(sizeof(Vector)); }

  // Those that would begin beyond the cache's rows are left out.
  DEVICE static int pieces_of(const Cursor<V>& at, int tile) {
    return smaller<int>(ceil_div<u32>(larger(at.span.start - tile * V::kKeys, 0), kPieceRuns * kRunRows), kTilePieces);
  }

 public:
  struct Record {
    DecodeParams<V> decode;
    int as_before;  // its work is dealt to the blocks as that of the record before it
  };
  // A block's first chunk. Finding it takes about as long as a hand-over, so it is kept from layer to layer.
  using Start = Cursor<V>;
  using Shared = DecodeShared<V>;

  static constexpr int kSlotBytes = run_offset(kTileRuns - 1) + kRunBytes;

  template <class R>
  DEVICE static void fill(const Record& record, Start& start, Filler<R>& filler) {
    const DecodeParams<V>& p = record.decode;
    const Problem<V>& problem = p.problem;
    if (!record.as_before) start = Start(problem, p.schedule);
    for (Cursor<V> at = start; !at.done(); at.next_chunk(problem, p.schedule)) {
#pragma unroll 1
      for (int tile = at.tiles.begin; tile < at.tiles.end; ++tile) {
        i64 offsets[kTileRuns];
        u32 bytes[kTileRuns];
#pragma unroll
        for (int run = 0; run < kTileRuns; ++run) {
          bytes[run] = rows_in_run(problem, at, tile, run) * kRowBytes<V>;
          const int row = bytes[run] ? tile * V::kKeys + run * kRunRows : at.span.start;
          offsets[run] = problem.row_index(at.sequence, at.kv_head, row) * kRowBytes<V>;
        }
        const int pieces = pieces_of(at, tile);
#pragma unroll 1
        for (int values = 0; values < 2; ++values) {
          const u8* cache = cache_row(problem, values, 0);
#pragma unroll
          for (int piece = 0; piece < kTilePieces; ++piece) {
            if (piece >= pieces) break;
            filler.begin();
            u32 total = 0;
#pragma unroll
            for (int run = piece * kPieceRuns; run < (piece + 1) * kPieceRuns; ++run)
              filler.copy(run_offset(run), cache + offsets[run], bytes[run]), total += bytes[run];
            filler.end(total);
          }
        }
      }
    }
  }

  template <class R>
  DEVICE static void work(const Record& record, Start& start, Worker<R>& worker, Shared& shared, Exchange& exchange,
                          bool faulted) {
    if (!find_first_chunk(record, start, faulted, worker.lane)) return;
    Cursor<V> at = start;
    if (at.done()) return;
    // A copy, in registers. The record is in shared memory, and would be read again after every store there.
    const DecodeParams<V> p = record.decode;
    sync_block();
    shared.clear();
    Tiles<R> tiles = {worker};
    Decode<V>::attend(p, shared, at, tiles, exchange, worker.warp, worker.lane);
    sync_block();
  }

 private:
  // Stands in for a `Stream`. In the ring each tile's keys are followed by its values.
  template <class R>
  struct Tiles {
    // The second tile's keys lie behind all of the first.
    static constexpr int kAtOnce = R::kReach >= 3 * kTilePieces ? V::kTilesAtOnce : 1;
    static_assert(kAtOnce <= 2 && kAtOnce * kTilePieces <= kWorkerWarps);

    Worker<R>& worker;
    // Of each tile: its first piece, and how many its keys have. An absent tile has none.
    typename R::Position firsts[kAtOnce];
    int pieces[kAtOnce];
    // For keys and for values: the offset in the ring of the lane's run of each tile, and the piece that the warp
    // waits for, if its index is not negative.
    int runs[2][kAtOnce];
    typename R::Position awaited[2];

    // For a chunk's first tiles this is done while the queries are on their way, so its results are pinned.
    DEVICE void locate(const Cursor<V>& at, int tile, int key_run, int value_run) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        firsts[i] = worker.next;
        pieces[i] = i == 0 || tile + kAtOnce <= at.tiles.end ? pieces_of(at, tile + i) : 0;
        runs[0][i] = opaque(offset_of(firsts[i], 0, key_run));
        runs[1][i] = opaque(offset_of(firsts[i], pieces[i], value_run));
        worker.next = worker.next.after(2 * pieces[i]);
      }
      const bool is_later = worker.warp >= kTilePieces;
      const typename R::Position first = is_later ? firsts[kAtOnce - 1] : firsts[0];
      const int count = is_later ? pieces[kAtOnce - 1] : pieces[0], own = worker.warp % kTilePieces;
      const bool waits = worker.warp < kAtOnce * kTilePieces && own < count;
#pragma unroll
      for (int values = 0; values < 2; ++values) {
        const typename R::Position piece = first.after(values * count + own);
        awaited[values] = {opaque(waits ? piece.index : -1), u32(opaque(piece.parity))};
      }
    }

    template <int kCount>
    DEVICE void take(const Vector* (&first)[kCount], bool values, int) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) first[i] = reinterpret_cast<const Vector*>(*worker.ring.slots + runs[values][i]);
      if (awaited[values].index >= 0) worker.ring.await(awaited[values]);
      sync_block();
    }

    DEVICE void release(bool values) {
#pragma unroll
      for (int i = 0; i < kAtOnce * kTilePieces; ++i) {
        const int tile = i / kTilePieces, piece = i % kTilePieces;
        if (piece < pieces[tile]) worker.ring.release(firsts[tile].after(values * pieces[tile] + piece), 1);
      }
    }

    // Of a run of the keys or values that begin `skipped` pieces after `first`.
    DEVICE static int offset_of(typename R::Position first, int skipped, int run) {
      return first.after(skipped + run / kPieceRuns).index * R::kSlotBytes + run_offset(run);
    }
  };
};

}  // namespace attention
