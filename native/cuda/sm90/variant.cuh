// A variant is what one kind of attention tells the kernels: which tiles to visit, and how to turn
// a tile of raw products into scores. The kernels are templates over it and know no mask of their
// own.
#pragma once

#include "cuda/sm90/tiles.cuh"

namespace ft::sm90 {

// The backward pass over keys holds its scores transposed.
enum Orientation { QueriesDown, KeysDown };

// Dense, causal and windowed attention.
struct BandVariant {
  Band band;
  // Scores in base 2 are `exponent_scale` times what `modify` leaves. It is positive, so that it
  // commutes with the row maximum and keeps -infinity. The scale's sign goes in apart.
  float exponent_scale, sign;
  bool positive;

  explicit BandVariant(const AttentionProblem& problem)
      : band(problem.band),
        exponent_scale(problem.scale == 0 ? 1.f : fabsf(problem.scale) * kLog2E),
        sign(float((problem.scale > 0) - (problem.scale < 0))),
        positive(problem.scale > 0) {}

  // Whether tiles differ in the work that they bring.
  bool uneven() const { return band.highest < band.keys - 1 || band.lowest > 1 - band.queries; }

  FT_DEVICE Span key_tiles(Corner queries, int rows, int tile_length) const {
    return band.keys_of({queries.position, queries.position + rows}).tiles(tile_length);
  }

  FT_DEVICE Span query_tiles(Corner keys, int rows, int tile_length) const {
    return band.queries_of({keys.position, keys.position + rows}).tiles(tile_length);
  }

  // `rows` is the corner of the warpgroup's 64 rows. An interior tile costs one uniform branch.
  template <Orientation kOrientation, int kColumns>
  FT_DEVICE void modify(Accumulator<kColumns>& scores, Corner rows, int first_column) const {
    const Span down{rows.position, rows.position + kGroupRows};
    const Span along{first_column, first_column + kColumns};
    const bool interior =
        kOrientation == QueriesDown ? band.covers(down, along) : band.covers(along, down);
    if (interior && positive) return;

    uint32_t begin[2], size[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = rows.position + thread_row() + 8 * half;
      const Span visible = kOrientation == QueriesDown ? band.keys_of({row, row + 1})
                           : row < band.keys           ? band.queries_of({row, row + 1})
                                                       : Span{0, 0};
      begin[half] = visible.begin - first_column - thread_column();
      size[half] = visible.size();
    }
    scores.each([&](float& score, int half, int column) {
      score = column - begin[half] < size[half] ? score * sign : -kInfinity;
    });
  }
};

}  // namespace ft::sm90
