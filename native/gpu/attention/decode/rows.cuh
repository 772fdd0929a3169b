// A warp's rows: their scores, their online softmax, and what becomes of their sums.
#pragma once

#include "common/elementary.h"
#include "gpu/attention/decode/partial.cuh"
#include "gpu/attention/decode/task.cuh"

namespace ft::portable::decoding {

template <class Shape>
class WarpRows {
 public:
  using Mma = typename Shape::Mma;
  using Scores = Accumulator<Mma, kBlock, Shape::kWarpKeys>;
  using Sums = Accumulator<Mma, kBlock, Shape::kDim>;
  static constexpr int kLaneRows = Mma::kLaneRows;
  static constexpr bool kGenerated = Shape::Variant::kGenerated;
  static constexpr bool kHasDescales = Shape::Variant::kHasFloat8Cache;

  Sums sums{};  // Of the values, weighted against each row's maximum so far.

  FT_DEVICE WarpRows(const AttentionProblem& p, const Task<Shape>& task) : p_(p), task_(task) {
    if constexpr (kHasDescales) {
      const int64_t index = int64_t(task.sequence.index) * p.kv_heads + task.own_kv_head();
      if (p.descale.k) of_keys_ = p.descale.k[index];
      if (p.descale.v) of_values_ = p.descale.v[index];
    }
    unrolled<kLaneRows>([&](int i) {
      rows_[i] = task.row(Shape::first_warp_row() + Mma::row(i));
      slopes_[i] =
          p.slopes ? p.slopes[int64_t(task.sequence.index) * p.heads + rows_[i].head] : 0.f;
      masses_[i] = Mass<Mma>::none();
    });
  }

  // Turns the products with the keys from `first_key` on into `score_of` them.
  FT_DEVICE void score(Scores& scores, int32_t first_key) const {
    const Sequence& sequence = task_.sequence;
    scores.scale(p_.scale * of_keys_);
    if (!kGenerated && p_.softcap != 0) {
      const float inverse = __fdividef(1.f, p_.softcap);
      scores.each([&](float& score, int) {
        score = __fmul_rn(p_.softcap, elementary::tanh(score * inverse));
      });
    }
    if (!kGenerated && p_.slopes) {
      each_score(scores, first_key, [&](float& score, int i, int32_t key) {
        score = fmaf(-slopes_[i], fabsf(float(key - rows_[i].query - sequence.diagonal)), score);
      });
    }
    if (!sequence.band.covers(task_.queries, {first_key, first_key + Shape::kWarpKeys})) {
      each_score(scores, first_key, [&](float& score, int i, int32_t key) {
        if (!sequence.band.keys_of({rows_[i].query, rows_[i].query + 1}).contains(key))
          score = -kInfinity;
      });
    }
    task_.variant.modify(scores, rows_, first_key);
  }

  // Turns scores into weights, and brings the sums to the new maxima. Totals stay split over the
  // lanes of a row until `settle`.
  FT_DEVICE void absorb(Scores& scores) {
    RowVector<Mma, kBlock> maxima, decays;
    unrolled<kLaneRows>([&](int i) { maxima.at[i] = masses_[i].maximum; });
    scores.each([&](float score, int i) { maxima.at[i] = fmaxf(maxima.at[i], score); });
    unrolled<kLaneRows>([&](int i) {
      const float maximum =
          Mma::across_row(maxima.at[i], [](float a, float b) { return fmaxf(a, b); });
      decays.at[i] = weight_of<Mma>(masses_[i].maximum, maximum);
      masses_[i] = {maximum, masses_[i].total * decays.at[i]};
    });
    scores.each([&](float& score, int i) {
      score = weight_of<Mma>(score, masses_[i].maximum);
      masses_[i].total += score;
    });
    bool has_moved = false;
    unrolled<kLaneRows>([&](int i) { has_moved |= decays.at[i] != 1.f; });
    if (gpu::lanes_where(has_moved)) sums.scale_rows(decays);
  }

  FT_DEVICE void settle() {
    if constexpr (kHasDescales) sums.scale(of_values_);
    unrolled<kLaneRows>([&](int i) {
      masses_[i].total = Mma::across_row(masses_[i].total, [](float a, float b) { return a + b; });
    });
  }

  // For `Merger`: the lane's share of its ith row, dims past the problem's included.
  FT_DEVICE void hand_over(int i, Mass<Mma>& mass, float* to) const {
    if (Mma::column(0) == 0) mass = masses_[i];
    unrolled<Sums::kAlong, Mma::kLaneColumns>(
        [&](int n, int j) { to[n * kBlock + Mma::column(j)] = sums.blocks[0][n].at[i][j]; });
  }

  FT_DEVICE void write_partials(const Partials<Mma>& partials) const {
    each_row([&](int i, int64_t row) {
      const int64_t at = row * partials.splits + task_.split;
      if (Mma::column(0) == 0) partials.masses[at] = masses_[i];
      write_row(partials.sums + at * p_.value_dim, i, 1.f);
    });
  }

  FT_DEVICE void write_results() const {
    each_row([&](int i, int64_t row) {
      const FinishedRow<Mma> finished(p_, rows_[i].head, masses_[i]);
      if (Mma::column(0) == 0) p_.store_lse(row, finished.lse);
      const int64_t offset =
          p_.out.offset(task_.sequence.entry, task_.position_of(rows_[i]), rows_[i].head);
      write_row(static_cast<typename Shape::T*>(p_.out.data) + offset, i, finished.factor);
    });
  }

 private:
  // visit(score, which of the lane's rows, key)
  template <class Visitor>
  static FT_DEVICE void each_score(Scores& scores, int32_t first_key, Visitor visit) {
    scores.each_block([&](auto& block, int, int column) {
      unrolled<kLaneRows, Mma::kLaneColumns>(
          [&](int i, int j) { visit(block.at[i][j], i, first_key + column + Mma::column(j)); });
    });
  }

  // visit(which of the lane's rows, its place in `lse`), for those that exist.
  template <class Visitor>
  FT_DEVICE void each_row(Visitor visit) const {
    unrolled<kLaneRows>([&](int i) {
      if (rows_[i].exists)
        visit(i, p_.row_index(task_.sequence.entry, rows_[i].head, task_.position_of(rows_[i])));
    });
  }

  template <class To>
  FT_DEVICE void write_row(To* to, int i, float factor) const {
    unrolled<Sums::kAlong, Mma::kLaneColumns>([&](int n, int j) {
      const int dim = n * kBlock + Mma::column(j);
      if (dim < p_.value_dim) to[dim] = To(sums.blocks[0][n].at[i][j] * factor);
    });
  }

  const AttentionProblem& p_;
  const Task<Shape>& task_;
  Row rows_[kLaneRows];
  float of_keys_ = 1, of_values_ = 1;  // A float8 cache's descales.
  float slopes_[kLaneRows];
  Mass<Mma> masses_[kLaneRows];
};

}  // namespace ft::portable::decoding
