// The way of a product's x to a worker warp, which has one slice of K and takes it in spans of at
// most kUnits units:
//
//   exchange --- request, complete ---> Arriving --- normalize ---> Arriving --- Staged::take ---> Staged
//
// `Arriving` holds a span as rms.cuh deals it: lane l has chunks l, l + 32, ... of each token.
#pragma once

#include "linear/multiply.cuh"
#include "norm/rms.cuh"
#include "persistent/exchange.cuh"

// The `warp_sum` of values[lane * kCount / 32]. At each distance a lane keeps half of what it has, which spares
// shuffles.
template <int kCount>
DEVICE float warp_sums(float (&values)[kCount], int lane) {
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2) {
    const int half = kCount * distance / kWarp;
    const bool upper = lane & distance;
#pragma unroll
    for (int i = 0; i < half; ++i)
      values[i] = (upper ? values[i + half] : values[i]) + shuffle_xor(upper ? values[i] : values[i + half], distance);
    if (half == 0) values[0] += shuffle_xor(values[0], distance);
  }
  return values[0];
}

template <int kTokens, int kUnits>
class Arriving {
 public:
  static constexpr int kVectors = ceil_div(kUnits * kUnitChunks, kWarp);
  using Row = Vector[kVectors];

  Row rows[kTokens];

  // Where a span lies in rows of `k` inputs. What lies beyond them, and absent tokens, are zeros.
  struct Span {
    const Vector* first;  // this lane's
    int stride, chunks, tokens;

    DEVICE Span(const T* x, u32 x_stride, u32 k, Range units, int tokens, int lane)
        : first(reinterpret_cast<const Vector*>(x) + units.begin * kUnitChunks + lane),
          stride(x_stride / kChunk),
          chunks(smaller<int>(units.end * kUnitChunks, k / kChunk) - units.begin * kUnitChunks - lane),
          tokens(tokens) {}

    DEVICE bool has(int token, int i) const { return i * kWarp < chunks && token < tokens; }
    DEVICE const Vector* at(int token, int i) const { return first + token * stride + i * kWarp; }
  };

  DEVICE void request(const Span& span, int end = kTokens, int begin = 0) {
#pragma unroll
    for (int i = begin * kVectors; i < end * kVectors; ++i)
      rows[i / kVectors][i % kVectors] =
          load_coherent_if(span.has(i / kVectors, i % kVectors), span.at(i / kVectors, i % kVectors));
  }

  // Follows a `request` of all tokens.
  DEVICE void complete(Exchange& exchange, const T* x, const Span& span) {
    exchange.complete(x, [&] { return has_gaps(kTokens); }, [&] { fill_gaps(span); });
  }

  // The same for two spans at once.
  DEVICE void complete_with(Arriving& other, Exchange& exchange, const T* x, const Span& span, const Span& other_span) {
    exchange.complete(
        x, [&] { return has_gaps(kTokens) | other.has_gaps(kTokens); },
        [&] { fill_gaps(span), other.fill_gaps(other_span); });
  }

  // Follows a `request` of one token. All blocks asking for all tokens again and again would hold up those that they
  // wait for, so the others are asked for only once some of that one is there.
  DEVICE void complete_first(Exchange& exchange, const T* x, const Span& span) {
    if constexpr (kTokens > 1) {
      exchange.await_any(x, [&] { return has_gaps(1); }, [&] { return has_some(span); }, [&] { request(span, 1); });
      request(span, kTokens, 1), fill_gaps(span, 1);
    }
    complete(exchange, x, span);
  }

  // The span is the warp's whole slice. The workers meet once inside, to share their `squares`.
  DEVICE void normalize(const Row& gains, int units, float inverse_k, float epsilon, Squares* squares, int warp,
                        int lane) {
    float values[kTokens] = {};
    each_vector(units, [&](Vector& vector, int token, int) {
      values[token] = Chunk::of<T>(vector).add_squares(values[token]);
    });
    // Each group of lanes takes one token from here on.
    constexpr int kLanes = kWarp / kTokens;
    const float sum = warp_sums(values, lane);
    if (lane % kLanes == 0) squares[lane / kLanes].of_slice[warp] = sum;
    sync_block();
    const float factor = squares[lane / kLanes].factor(inverse_k, epsilon);
#pragma unroll
    for (int token = 0; token < kTokens; ++token)
      values[token] = kTokens == 1 ? factor : shuffle(factor, token * kLanes);
    each_vector(units, [&](Vector& vector, int token, int i) {
      // Kept as floats since the squares, the span would not fit the registers.
      if constexpr (kTokens > 4)
        for (u32& word : vector.word) word = opaque(word);
      vector = Chunk::of<T>(vector).normalized(values[token], Chunk::of<T>(gains[i])).template packed<T>();
    });
  }

 private:
  DEVICE static bool has_gap(const Vector& vector) {
    Gaps gaps;
    gaps.look_at(vector);
    return gaps.exist();
  }

  DEVICE bool has_gaps(int tokens) const {
    Gaps gaps;
#pragma unroll
    for (int i = 0; i < tokens * kVectors; ++i) gaps.look_at(rows[i / kVectors][i % kVectors]);
    return gaps.exist();
  }

  // Of the first token.
  DEVICE bool has_some(const Span& span) const {
    bool any = false;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) any |= span.has(0, i) & !has_gap(rows[0][i]);
    return any;
  }

  // Asks again for only those vectors that have gaps, so the look that finds the last of them is a short one.
  DEVICE void fill_gaps(const Span& span, int tokens = kTokens) {
#pragma unroll
    for (int i = 0; i < tokens * kVectors; ++i) {
      Vector& vector = rows[i / kVectors][i % kVectors];
      vector = load_coherent_if(has_gap(vector), span.at(i / kVectors, i % kVectors), vector);
    }
  }

  template <class Visit>
  DEVICE void each_vector(int units, Visit visit) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (i > 0 && i * kWarp >= units * kUnitChunks) break;
#pragma unroll
      for (int token = 0; token < kTokens; ++token) visit(rows[token][i], token, i);
    }
  }
};

// A span in a warp's own shared memory.
template <int kTokens, int kUnits>
struct Staged {
  // The odd length puts the rows of a matrix into different banks.
  Vector rows[kTokens][kUnits * kUnitChunks + 1];

  DEVICE void take(const Arriving<kTokens, kUnits>& source, int lane) {
    sync_warp();
#pragma unroll
    for (int i = 0; i < kTokens * Arriving<kTokens, kUnits>::kVectors; ++i) {
      const int token = i % kTokens, chunk = i / kTokens * kWarp + lane;
      if (kUnits % 2 == 0 || chunk < kUnits * kUnitChunks) rows[token][chunk] = source.rows[token][i / kTokens];
    }
    sync_warp();
  }

  // Where a lane points for `load_matrices`, which gives the B fragments of two steps.
  DEVICE const Vector* fragments(int lane) const { return &rows[lane % kTokens][lane / 8]; }
};
