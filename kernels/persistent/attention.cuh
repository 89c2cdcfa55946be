// Decode attention (attention/decode.cuh) as a phase. The runs of a tile of keys or values fill a few pieces of the
// ring.
#pragma once

#include "attention/decode.cuh"
#include "persistent/exchange.cuh"
#include "persistent/ring.cuh"

namespace attention {

template <class V>
class AttentionPhase {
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

  template <class W>
  DEVICE static void work(const Record& record, Start& start, W& worker, Shared& shared, Exchange& exchange,
                          bool faulted) {
    const DecodeParams<V>& p = record.decode;
    const auto zero = [](Vector* at) { Exchange::send(at, Vector{}); };
    // After a fault the cache stays as it is, but the next phase still waits for every row.
    if (faulted) return Padding<V>::everything().clear(p.problem, p.y, zero);
    Padding<V>(p.problem).clear(p.problem, p.y, zero);
    if (!record.as_before) {
      const Start found(p.problem, p.schedule);
      sync_warp();
      if (worker.lane == 0) start = found;
      sync_warp();
    }
    Cursor<V> at = start;
    if (at.done()) return;
    preload(p);
    sync_block();
    shared.clear();
    sync_block();
    Tiles<W> tiles = {worker};
    Decode<V>::attend(p, shared, at, tiles, exchange, worker.warp, worker.lane);
    sync_block();
  }

 private:
  // Stands in for a `Tile`, for the one run that a lane addresses.
  struct OwnRun {
    const Vector* first;

    DEVICE const Vector* row(int i, int) const { return first + i * Tile<V>::kRowVectors; }
  };

  // Stands in for a `Stream`.
  template <class W>
  struct Tiles {
    W& worker;
    int pieces = 0;

    // Each of the first warps waits for one piece.
    DEVICE OwnRun take(const Cursor<V>& at, int tile, int run) {
      pieces = pieces_of(at, tile);
      if (worker.warp < pieces) worker.ring.await(worker.next.after(worker.warp));
      sync_block();
      return {reinterpret_cast<const Vector*>(worker.ring.slots[worker.next.after(run / kPieceRuns).index] +
                                              run_offset(run))};
    }

    DEVICE void release() {
      if (worker.warp < pieces) worker.ring.release(worker.next.after(worker.warp), kWorkerWarps);
      worker.next = worker.next.after(pieces);
    }
  };
};

}  // namespace attention
