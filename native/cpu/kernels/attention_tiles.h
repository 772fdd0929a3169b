// What the two passes of attention share: the tiling, and the making of a tile of scores.
//
// A tile is held transposed, [key, query], so that each lane belongs to one query. The softmax then
// needs no sums across lanes, and keys and values enter the products as broadcast scalars, which
// suits any head dim and any number of keys without padding.
#pragma once

#include "cpu/kernels/team.h"
#include "cpu/simd/product.h"

namespace ft::cpu::FT_ISA {

// A tile of scores is kTileKeys by one panel of queries: 16 KiB, half of a small L1. The panels of
// a block share each copy of a tile's keys and values.
inline constexpr int32_t kTileKeys = 64, kPanelQueries = 64;

// Hands out the parts of one thread's scratch. With no memory it only measures them.
class Carver {
 public:
  explicit Carver(float* memory = nullptr) : memory_(memory) {}

  int64_t used() const { return used_; }

  Tile<float> tile(int64_t rows, int64_t columns) {
    const Tile<float> part{memory_ ? memory_ + used_ : nullptr, round_up(columns, kLanes)};
    used_ += rows * part.stride;
    return part;
  }

  float* line(int64_t count) { return tile(1, count).data; }

 private:
  float* memory_;
  int64_t used_ = 0;
};

// One head of one sequence.
struct Head {
  int64_t batch, index;

  // [position, dim], from `position` on.
  Matrix of(const AttentionProblem& problem, const HeadTensor& tensor, int32_t position) const {
    return {advance({tensor.data, problem.dtype}, tensor.offset(batch, position, index)),
            tensor.position_stride, tensor.dim_stride};
  }
};

FT_INLINE Span overlap(Span a, Span b) { return {greater(a.begin, b.begin), lesser(a.end, b.end)}; }

// The part of `whole` that lies in the `index`th run of `length` positions from `origin`.
FT_INLINE Span piece(Span whole, int32_t origin, int32_t length, int32_t index) {
  return overlap(whole, {origin + index * length, origin + (index + 1) * length});
}

// Roughly what one product over a block of queries and the keys that they see costs, per dim.
inline int64_t block_cycles_per_dim(const Band& band, int32_t block_queries) {
  const int64_t queries = round_up(lesser(block_queries, band.queries), kLanes);
  const int64_t reach = int64_t(band.highest) - band.lowest + queries;
  return queries * (greater<int64_t>(lesser<int64_t>(band.keys, reach), 0) + kLanes) / (2 * kLanes);
}

// Dense float copies of one tile's keys and values. Even floats are worth copying: a head's rows
// tend to lie a large power of two apart, where they would fight over a few sets of the cache.
struct KeyTile {
  Span span{};
  Tile<float> keys, values;

  KeyTile(const AttentionProblem& problem, Carver& carver)
      : keys(carver.tile(kTileKeys, problem.head_dim)),
        values(carver.tile(kTileKeys, problem.value_dim)) {}

  void read(const AttentionProblem& problem, Head kv_head, Span positions) {
    span = positions;
    read_block(keys, kv_head.of(problem, problem.k, span.begin), span.size(), problem.head_dim);
    read_block(values, kv_head.of(problem, problem.v, span.begin), span.size(), problem.value_dim);
  }

  Tile<float> keys_from(int32_t key) const { return keys.from(key - span.begin, 0); }
  Tile<float> values_from(int32_t key) const { return values.from(key - span.begin, 0); }
};

inline void scale_tile(Tile<float> tile, int32_t rows, int32_t columns, float factor) {
  for (int32_t row = 0; row < rows; ++row) {
    for (int32_t i = 0; i < columns; i += kLanes)
      store(tile[row] + i, load(tile[row] + i) * factor);
  }
}

// Fills `to` [dim, query] with the queries times the scale. Both passes start from this, so the
// backward pass meets the very scores that `lse` was made from.
inline void read_scaled_queries(Tile<float> to, const AttentionProblem& problem, Head head,
                                Span queries) {
  const Matrix q = head.of(problem, problem.q, queries.begin);
  read_padded(to, q.transposed(), problem.head_dim, queries.size());
  scale_tile(to, problem.head_dim, queries.size(), problem.scale);
}

// Stores `from` [dim, query] into `to` [query, dim], by way of `spare` if it needs narrowing.
inline void write_transposed(const Matrix& to, Tile<float> from, int32_t queries, int32_t dims,
                             Tile<float> spare) {
  const bool direct = to.origin.dtype == DType::Float32;
  const Tile<float> rows{direct ? static_cast<float*>(to.origin.data) : spare.data,
                         direct ? to.row_stride : spare.stride};
  read_block(rows, from.matrix().transposed(), queries, dims);
  if (!direct) write_block(to, rows, queries, dims);
}

inline void mask_scores(Tile<float> scores, const Band& band, Span queries, Span keys) {
  for (int32_t lane = 0; lane < queries.size(); lane += kLanes) {
    Ints distance = keys.begin - (queries.begin + lane) - lane_numbers();
    for (int32_t key = 0; key < keys.size(); ++key, distance += 1) {
      float* const at = scores[key] + lane;
      const Floats not_ahead = distance <= band.highest ? load(at) : splat(-kInfinity);
      store(at, distance >= band.lowest ? not_ahead : splat(-kInfinity));
    }
  }
}

// Fills `scores` [key, query] with what enters the softmax: -infinity where a query sees no key.
inline void make_scores(Tile<float> scores, const AttentionProblem& problem,
                        Tile<float> scaled_queries, Span queries, const KeyTile& tile, Span keys) {
  multiply({scores, as_is(tile.keys_from(keys.begin)), scaled_queries, kNoAddend, keys.size(),
            queries.size(), problem.head_dim});
  if (!problem.band.covers(queries, keys)) mask_scores(scores, problem.band, queries, keys);
}

// e^x for a score less its row's maximum or lse, within 3e-7 of the largest weight. Weights below
// 2^-100 become 0: they add nothing, and would make subnormal products, which are very slow.
FT_INLINE Floats weight_of(Floats x) {
  // Adding this rounds to a whole number, and leaves that number's biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats rounded = x * kLog2E + kRounder;
  const Floats f = x * kLog2E - (rounded - kRounder);
  const Floats power = elementary::polynomial(f, 1.f, 0.693147004f, 0.240222469f, 0.0555071123f,
                                              0.00967129413f, 0.00132694072f);
  return x < -100 * kLn2 ? Floats{} : power * Floats(Words(rounded) << 23);
}

}  // namespace ft::cpu::FT_ISA
