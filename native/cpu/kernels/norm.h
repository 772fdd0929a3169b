// Layer norm and RMS norm. The second is the first with a mean of 0.
#pragma once

#include "cpu/kernels/softmax.h"

namespace ft::cpu::FT_ISA {

// An optional [columns] parameter as floats, with `neutral` standing in where it is absent.
class Parameter {
 public:
  Parameter(Context& context, Array array, int64_t columns, float neutral)
      : buffer_(context, columns), values_(buffer_.get()) {
    if (array.data) {
      values_ = stage(array, 0, columns, values_);
    } else {
      fill(values_, columns, neutral);
    }
  }

  const float* values() const { return values_; }

 private:
  Scratch<float> buffer_;
  float* values_;
};

inline void run(Context& context, const Norm& norm) {
  const int64_t columns = norm.columns;
  const Parameter weights(context, norm.weight, columns, 1.f);
  const Parameter biases(context, norm.bias, columns, -0.f);
  const float *const weight = weights.values(), *const bias = biases.values();
  const double share = 1.0 / double(columns);
  for_each_row(context, norm, [&](int64_t row, const float* x, float* spare) {
    float* const out = destination(norm.out, row * columns, spare);
    const float mean = norm.mean ? float(sum(x, columns) * share) : 0.f;
    // Centring first keeps the variance of a row whose mean is large.
    FT_INDEPENDENT
    for (int64_t i = 0; i < columns; ++i) out[i] = x[i] - mean;
    const float rstd = float(1 / sqrt(sum_of_squares(out, columns) * share + norm.epsilon));
    FT_INDEPENDENT
    for (int64_t i = 0; i < columns; ++i) out[i] = out[i] * rstd * weight[i] + bias[i];
    commit(norm.out, row * columns, columns, out);
    if (norm.mean) norm.mean[row] = mean;
    norm.rstd[row] = rstd;
  });
}

// Writes one row of dx, and adds the row's part to the sums for d_weight and d_bias.
inline void differentiate_norm(const NormBackward& norm, int64_t row, const float* weight,
                               Tile<float> buffers, double* d_weight, double* d_bias) {
  const int64_t columns = norm.columns, begin = row * columns;
  const float* const x = stage(norm.x, begin, columns, buffers[0]);
  const float* const d_out = stage(norm.d_out, begin, columns, buffers[1]);
  float *const unit = buffers[0], *const d_unit = buffers[1];
  const float mean = norm.mean ? norm.mean[row] : 0.f, rstd = norm.rstd[row];
  FT_INDEPENDENT
  for (int64_t i = 0; i < columns; ++i) {
    const float normalised = (x[i] - mean) * rstd, gradient = d_out[i];
    d_weight[i] += gradient * normalised;
    d_bias[i] += gradient;
    unit[i] = normalised;
    d_unit[i] = gradient * weight[i];
  }
  // The normalised row cannot move along itself, nor, if it is centred, along the ones.
  const float along_unit = float(dot(d_unit, unit, columns)) / float(columns);
  const float along_ones = norm.mean ? float(sum(d_unit, columns)) / float(columns) : 0.f;
  float* const dx = destination(norm.dx, begin, d_unit);
  FT_INDEPENDENT
  for (int64_t i = 0; i < columns; ++i) {
    dx[i] = (d_unit[i] - along_ones - unit[i] * along_unit) * rstd;
  }
  commit(norm.dx, begin, columns, dx);
}

// Rows are grouped by their count alone, and the groups' sums are added in order.
inline void run(Context& context, const NormBackward& norm) {
  constexpr int64_t kMaxGroups = 64, kShortestGroup = 32, kPiece = 256;
  const int64_t columns = norm.columns, padded = round_up(columns, kLanes);
  const int64_t group_rows = greater(kShortestGroup, ceil_div(norm.rows, kMaxGroups));
  const int64_t groups = ceil_div(norm.rows, group_rows);
  const Parameter weight(context, norm.weight, columns, 1.f);
  const Team team(context, groups, group_rows * (2 * columns + 100));
  const Scratch<float> buffers(context, 2 * padded, team.size());
  const Scratch<double> d_weights(context, columns, groups), d_biases(context, columns, groups);
  team.for_each([&](int64_t group, int member) {
    fill(d_weights.get(group), columns, 0.0);
    fill(d_biases.get(group), columns, 0.0);
    const int64_t end = lesser((group + 1) * group_rows, norm.rows);
    for (int64_t row = group * group_rows; row < end; ++row) {
      differentiate_norm(norm, row, weight.values(), {buffers.get(member), padded},
                         d_weights.get(group), d_biases.get(group));
    }
  });

  const auto add_groups = [&](Array out, const Scratch<double>& sums) {
    for_each_piece(context, columns, kPiece, groups / 2, [&](int64_t begin, int64_t count) {
      double totals[kPiece] = {};
      for (int64_t group = 0; group < groups; ++group) {
        for (int64_t i = 0; i < count; ++i) totals[i] += sums.get(group)[begin + i];
      }
      float results[kPiece];
      for (int64_t i = 0; i < count; ++i) results[i] = float(totals[i]);
      commit(out, begin, count, results);
    });
  };
  if (norm.d_weight.data) add_groups(norm.d_weight, d_weights);
  if (norm.d_bias.data) add_groups(norm.d_bias, d_biases);
}

}  // namespace ft::cpu::FT_ISA
