// Softmax and cross-entropy, a row at a time.
#pragma once

#include "cpu/kernels/team.h"
#include "cpu/simd/staging.h"
#include "cpu/simd/sums.h"

namespace ft::cpu::FT_ISA {

// Calls `body(row, x, spare)`, with the row as floats and room for another.
template <class Body>
void for_each_row(Context& context, const Rows& rows, const Body& body) {
  const Team team(context, rows.rows, 2 * rows.columns + 100);
  const Scratch<float> buffers(context, rows.columns, 2 * team.size());
  team.for_each([&](int64_t row, int member) {
    const float* x = stage(rows.x, row * rows.columns, rows.columns, buffers.get(2 * member));
    body(row, x, buffers.get(2 * member + 1));
  });
}

inline void exponentiate(float* out, const float* x, float shift, int64_t count,
                         float residual = 0.f) {
  FT_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) out[i] = elementary::exp((x[i] - shift) - residual);
}

inline void scale_line(float* x, float factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) x[i] *= factor;
}

inline void run(Context& context, const Softmax& softmax) {
  const int64_t columns = softmax.columns;
  for_each_row(context, softmax, [&](int64_t row, const float* x, float* spare) {
    float* const out = destination(softmax.out, row * columns, spare);
    const float maximum = largest(x, columns);
    exponentiate(out, x, maximum, columns);
    const float total = float(sum(out, columns));
    if (softmax.log) {
      const float log_total = logf(total);
      for (int64_t i = 0; i < columns; ++i) out[i] = (x[i] - maximum) - log_total;
    } else {
      scale_line(out, 1.f / total, columns);
    }
    commit(softmax.out, row * columns, columns, out);
  });
}

inline void run(Context& context, const CrossEntropy& loss) {
  for (int64_t row = 0; row < loss.rows; ++row) {
    const int32_t target = loss.targets[row];
    if (target != loss.ignore_index && (target < 0 || target >= loss.columns)) {
      raise_fault(Fault::Target, target, loss.columns);
    }
  }
  for_each_row(context, loss, [&](int64_t row, const float* x, float* spare) {
    const int32_t target = loss.targets[row];
    const float maximum = largest(x, loss.columns);
    exponentiate(spare, x, maximum, loss.columns);
    const float log_total = logf(float(sum(spare, loss.columns)));
    loss.lse[row] = maximum + log_total;
    loss.residuals[row] = (maximum - loss.lse[row]) + log_total;
    // Not from `lse`, whose rounding would swamp a small loss under large logits.
    loss.losses[row] = target == loss.ignore_index ? 0.f : (maximum - x[target]) + log_total;
  });
}

inline void run(Context& context, const CrossEntropyBackward& loss) {
  const int64_t columns = loss.columns;
  for_each_row(context, loss, [&](int64_t row, const float* x, float* spare) {
    float* const dx = destination(loss.dx, row * columns, spare);
    const int32_t target = loss.targets[row];
    if (target == loss.ignore_index) {
      fill(dx, columns, 0.f);
    } else {
      exponentiate(dx, x, loss.lse[row], columns, loss.residuals[row]);
      if (target >= 0 && target < columns) dx[target] -= 1.f;
      scale_line(dx, loss.d_losses[row], columns);
    }
    commit(loss.dx, row * columns, columns, dx);
  });
}

}  // namespace ft::cpu::FT_ISA
