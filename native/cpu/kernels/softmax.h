// Softmax, a row at a time.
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

}  // namespace ft::cpu::FT_ISA
