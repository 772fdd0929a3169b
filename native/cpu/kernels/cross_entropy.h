// Cross-entropy, a row at a time.
#pragma once

#include "cpu/kernels/softmax.h"

namespace ft::cpu::FT_ISA {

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

inline void run(Context& context, const CrossEntropyAndGradient& both) {
  run(context, both.loss);
  run(context, both.gradient);
}

}  // namespace ft::cpu::FT_ISA
