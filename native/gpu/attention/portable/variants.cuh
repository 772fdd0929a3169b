// A variant turns one head's products of queries and keys into scores, as common/score.h defines
// them. The kernels are templates over it, and know no option of their own.
//
// To make weights, a kernel has the variant `rebase` a tile on its rows' levels, which gives
// their baselines, and then asks for each score's `weight`.
#pragma once

#include "common/score.h"
#include "gpu/attention/folded_scale.cuh"
#include "gpu/attention/plan.h"
#include "gpu/attention/portable/tiles.cuh"

namespace ft::portable {

using gpu::Baseline;

// Where a tile or a block of scores begins in its sequence.
struct Corner {
  int query, key;

  FT_DEVICE Corner moved(int rows, int columns) const { return {query + rows, key + columns}; }
};

// visit(i, j) for each of a lane's values in a block.
template <class Mma, class Visitor>
FT_DEVICE void each_value(Visitor visit) {
  unrolled<Mma::kLaneRows, Mma::kLaneColumns>(visit);
}

template <class Mma>
FT_DEVICE typename Mma::Block block_of(float value) {
  typename Mma::Block block;
  each_value<Mma>([&](int i, int j) { block.at[i][j] = value; });
  return block;
}

// An interior tile costs one uniform branch.
template <class Mma, int kRows, int kColumns>
FT_DEVICE void mask_band(Accumulator<Mma, kRows, kColumns>& scores, const Band& band, Corner tile) {
  if (band.covers({tile.query, tile.query + kRows}, {tile.key, tile.key + kColumns})) return;
  scores.each_block([&](auto& block, int row, int column) {
    each_value<Mma>([&](int i, int j) {
      const int query = tile.query + row + Mma::row(i);
      const Span keys = band.keys_of({query, query + 1});
      // One comparison tests both ends.
      if (uint32_t(tile.key - keys.begin + Mma::column(j) + column) >= uint32_t(keys.size()))
        block.at[i][j] = -kInfinity;
    });
  });
}

// What the variants that are built ahead of time share. mod_variant.cuh has its own of each.
struct BuiltIn {
  static constexpr bool kGenerated = false;
  using Tile = gpu::PlannedTile;
  struct Arguments {};

  static FT_DEVICE const Tile& tile(const Arguments&, const gpu::TilePlan& plan, int place, int) {
    return plan.tiles[place];
  }
};

// No option but the band, with a positive scale. It leaves the bare products, and folds the
// scale into the exponential.
template <class Mma>
class PlainVariant : public BuiltIn {
 public:
  using Block = typename Mma::Block;

  // The scale must stay finite in base 2.
  static bool serves(const AttentionProblem& p) {
    return p.scale > 0 && p.scale < 0x1p126f && !p.has_score_terms() && !p.query_segments &&
           !p.dropout.state;
  }

  FT_DEVICE PlainVariant(const AttentionProblem& problem, const Arguments&, const Tile& tile,
                         gpu::Axis, int)
      : band_(tile.sequence.band), scale_(gpu::FoldedScale::of(problem.scale)) {}

  FT_DEVICE float level(float product) const { return scale_.score(product); }

  // Only a row that is far from 0 needs `residual_of(row)`.
  template <int kRows, int kColumns, class Residual>
  FT_DEVICE auto rebase(Accumulator<Mma, kRows, kColumns>& scores,
                        const RowVector<Mma, kRows>& levels, Residual residual_of) const {
    RowVector<Mma, kRows, Baseline> rows;
    bool is_far = false;
    unrolled<decltype(rows)::kSize>([&](int i) {
      rows.at[i] = scale_.baseline({levels.at[i], 0.f});
      is_far |= rows.at[i].origin != 0.f;
    });
    if (__builtin_expect(!is_far, 1)) return rows;
    unrolled<decltype(rows)::kSize>(
        [&](int i) { rows.at[i] = scale_.baseline({levels.at[i], residual_of(i)}); });
    const auto rebased = scale_.rebaser();
    scores.each([&](float& score, int row) { score = rebased(score, rows.at[row].origin); });
    return rows;
  }

  FT_DEVICE float weight(float product, Baseline from) const {
    return Mma::exp2(scale_.exponent(product, from.offset));
  }

  template <class Scores>
  FT_DEVICE void scale_and_mask(Scores& scores, Corner tile, int) const {
    mask_band(scores, band_, tile);
  }

  FT_DEVICE Block add_terms(Block&, Corner) const { return block_of<Mma>(1.f); }
  FT_DEVICE bool drops() const { return false; }
  FT_DEVICE Block survivors(Corner) const { return block_of<Mma>(1.f); }
  FT_DEVICE void add_gradients(const AttentionBackward&, const Block&, const Block&, Corner) const {
  }

 private:
  const Band& band_;
  gpu::FoldedScale scale_;
};

// Every option, each behind a uniform branch. It leaves scores in natural-log units, and every
// row has an origin.
template <class Mma>
class GeneralVariant : public BuiltIn {
 public:
  using Block = typename Mma::Block;

  // `axis` is the one that `tile` was planned on.
  FT_DEVICE GeneralVariant(const AttentionProblem& problem, const Arguments&, const Tile& tile,
                           gpu::Axis axis, int head)
      : p_(problem), tile_(tile), sequence_(tile.sequence), axis_(axis), head_(head) {
    if (drops()) dropout_ = DropoutMask(p_.dropout, sequence_.index, head);
  }

  FT_DEVICE float level(float score) const { return score; }

  // `weight` takes the origins away. A row that saw no key gets weights of 0, not NaN.
  template <class Scores, int kRows, class Residual>
  FT_DEVICE auto rebase(Scores&, const RowVector<Mma, kRows>& levels, Residual residual_of) const {
    RowVector<Mma, kRows, Baseline> rows;
    unrolled<decltype(rows)::kSize>([&](int i) {
      rows.at[i] = {levels.at[i] == -kInfinity ? kInfinity : levels.at[i],
                    residual_of(i) * -kLog2E};
    });
    return rows;
  }

  FT_DEVICE float weight(float score, Baseline from) const {
    return Mma::exp2(fmaf(score - from.origin, kLog2E, from.offset));
  }

  template <class Scores>
  FT_DEVICE void scale_and_mask(Scores& scores, Corner tile, int) const {
    scores.scale(p_.scale);
    mask_band(scores, sequence_.band, tile);
    if (p_.query_segments) mask_segments(scores, tile);
  }

  // Applies softcap, ALiBi and the bias to what the masks have left. Returns the derivative. Taking
  // a block at a time spares the backward pass a whole tile of those.
  FT_DEVICE Block add_terms(Block& scores, Corner corner) const {
    Block derivative = block_of<Mma>(1.f);
    if (!p_.has_score_terms()) return derivative;
    Block sums = scores;
    if (p_.softcap != 0) {
      const float inverse = __fdividef(1.f, p_.softcap);
      each_value<Mma>([&](int i, int j) {
        const float squashed = elementary::tanh(sums.at[i][j] * inverse);
        sums.at[i][j] = __fmul_rn(p_.softcap, squashed);
        derivative.at[i][j] = fmaf(-squashed, squashed, 1.f);
      });
    }
    if (p_.slopes) {
      const float slope = p_.slopes[int64_t(sequence_.index) * p_.heads + head_];
      const int distance = corner.key - corner.query - sequence_.diagonal;
      each_value<Mma>([&](int i, int j) {
        sums.at[i][j] =
            fmaf(-slope, fabsf(float(distance + Mma::column(j) - Mma::row(i))), sums.at[i][j]);
      });
    }
    if (p_.bias.data) {
      const Block bias = load_bias(corner);
      each_value<Mma>([&](int i, int j) { sums.at[i][j] += bias.at[i][j]; });
    }
    each_value<Mma>([&](int i, int j) {
      if (scores.at[i][j] != -kInfinity) scores.at[i][j] = sums.at[i][j];
    });
    return derivative;
  }

  FT_DEVICE bool drops() const { return p_.dropout.state; }

  // 1 where dropout keeps a score, and 0 elsewhere.
  FT_DEVICE Block survivors(Corner corner) const {
    Block kept;
    unrolled<Mma::kLaneColumns / Mma::kColumnsPerDraw>([&](int run) {
      const int first = run * Mma::kColumnsPerDraw;
      const RandomWords draw =
          dropout_.draw(DropoutMask::group_of(corner.query + Mma::row(0)),
                        DropoutMask::group_of(corner.key + Mma::column(first)));
      unrolled<Mma::kLaneRows, Mma::kColumnsPerDraw>([&](int i, int j) {
        const uint32_t row = Mma::row(i), column = Mma::column(first + j);
        // An index that depends on the lane would send the words to local memory.
        const uint32_t upper = column % 2 ? draw.word[1] : draw.word[0];
        const uint32_t lower = column % 2 ? draw.word[3] : draw.word[2];
        kept.at[i][first + j] = dropout_.keeps(row % 2 ? lower : upper, row / 8 * 2 + column / 8);
      });
    });
    return kept;
  }

  // Masked scores, those past the lengths among them, have a gradient of 0.
  FT_DEVICE void add_gradients(const AttentionBackward& problem, const Block& gradient,
                               const Block&, Corner corner) const {
    const ScoreTensor& d_bias = problem.d_bias;
    if (!d_bias.data) return;
    each_value<Mma>([&](int i, int j) {
      if (gradient.at[i][j] != 0)
        Mma::add_to_global(static_cast<float*>(d_bias.data) + offset(d_bias, corner, i, j),
                           gradient.at[i][j]);
    });
  }

 protected:
  template <int kRows, int kColumns>
  FT_DEVICE void mask_segments(Accumulator<Mma, kRows, kColumns>& scores, Corner tile) const {
    const Span other = axis_ == gpu::Axis::Queries ? Span{tile.key, tile.key + kColumns}
                                                   : Span{tile.query, tile.query + kRows};
    if (tile_.unmixed.begin <= other.begin && other.end <= tile_.unmixed.end) return;
    const int32_t* query_ids = p_.query_segments + int64_t(sequence_.entry) * p_.queries;
    const int32_t* key_ids = p_.key_segments + int64_t(sequence_.entry) * p_.keys;
    scores.each_block([&](Block& block, int row, int column) {
      const Corner corner = tile.moved(row, column);
      each_value<Mma>([&](int i, int j) {
        if (query_ids[tensor_row(corner, i)] != key_ids[tensor_column(corner, j)])
          block.at[i][j] = -kInfinity;
      });
    });
  }

  // A lane's positions in the tensors. Past the sequence's end they repeat its last.
  FT_DEVICE int tensor_row(Corner corner, int i) const {
    return sequence_.first_query + lesser(corner.query + Mma::row(i), sequence_.band.queries - 1);
  }
  FT_DEVICE int tensor_column(Corner corner, int j) const {
    return sequence_.first_key + lesser(corner.key + Mma::column(j), sequence_.band.keys - 1);
  }

  FT_DEVICE int64_t offset(const ScoreTensor& tensor, Corner corner, int i, int j) const {
    return tensor.offset(sequence_.entry, head_, tensor_row(corner, i), tensor_column(corner, j));
  }

  FT_DEVICE Block load_bias(Corner corner) const {
    Block bias;
    const auto load = [&](auto element, auto widen) {
      const auto* data = static_cast<const decltype(element)*>(p_.bias.data);
      each_value<Mma>(
          [&](int i, int j) { bias.at[i][j] = widen(data[offset(p_.bias, corner, i, j)]); });
    };
    // The branch is outside the loads, so that all are in flight together.
    if (p_.bias.dtype == DType::Bool) {
      load(uint8_t{}, [](uint8_t stored) { return bias_term(stored, DType::Bool); });
      return bias;
    }
    if (p_.bias.dtype == DType::Float32) {
      load(float{}, [](float stored) { return stored; });
    } else {
      load(uint16_t{}, [&](uint16_t bits) {
        return p_.bias.dtype == DType::Float16 ? float(bit_cast<gpu::Float16>(bits))
                                               : __uint_as_float(uint32_t(bits) << 16);
      });
    }
    each_value<Mma>(
        [&](int i, int j) { bias.at[i][j] = bias_term(bias.at[i][j], DType::Float32); });
    return bias;
  }

  const AttentionProblem& p_;
  const gpu::PlannedTile& tile_;
  const Sequence& sequence_;
  gpu::Axis axis_;
  int head_;
  DropoutMask dropout_;
};

}  // namespace ft::portable
