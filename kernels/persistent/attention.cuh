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
    const DecodeParams<V>& p = record.decode;
    if (!find_first_chunk(record, start, faulted, worker.lane)) return;
    Cursor<V> at = start;
    if (at.done()) return;
    sync_block();
    shared.clear();
    sync_block();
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
    static_assert(kAtOnce * kTilePieces <= kWorkerWarps);

    Worker<R>& worker;
    // Of each tile that was taken last: its first piece, and how many it has.
    typename R::Position held[kAtOnce];
    int pieces[kAtOnce];

    // Each of the first warps waits for one piece.
    template <int kCount>
    DEVICE void take(const Vector* (&first)[kCount], const Cursor<V>& at, int tile, bool values, int run) {
      typename R::Position next = worker.next, own;
      bool has_piece = false;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        pieces[i] = i < kCount ? pieces_of(at, tile + i) : 0;
        if (i >= kCount) continue;
        held[i] = next.after(values ? pieces[i] : 0);
        const int index = worker.warp - i * kTilePieces;
        if (u32(index) < u32(pieces[i])) own = held[i].after(index), has_piece = true;
        const u8* slot = worker.ring.slots[held[i].after(run / kPieceRuns).index];
        first[i] = reinterpret_cast<const Vector*>(slot + run_offset(run));
        next = next.after(2 * pieces[i]);
      }
      if (values) worker.next = next;
      if (has_piece) worker.ring.await(own);
      sync_block();
    }

    DEVICE void release() {
#pragma unroll
      for (int i = 0; i < kAtOnce * kTilePieces; ++i) {
        const int tile = i / kTilePieces, piece = i % kTilePieces;
        if (piece < pieces[tile]) worker.ring.release(held[tile].after(piece), 1);
      }
    }
  };
};

}  // namespace attention
