#pragma once

#include "common/portable.h"

namespace ft {

// A row's log-sum-exp, as the sum of two floats. One would not do for the backward pass: beside a
// maximum of 1e9, the log of the row's total is rounded away. A weight is
// exp((score - rounded) - residual), whose first difference is exact wherever the weight counts.
struct Lse {
  float rounded, residual;

  // `log_total` is the log of the sum of exp(score - maximum).
  static FT_INLINE Lse of(float maximum, float log_total) {
    const float rounded = maximum + log_total;
    return {rounded, fabsf(rounded) < kInfinity ? (maximum - rounded) + log_total : 0.f};
  }

  // Of a row that saw no key.
  static FT_INLINE Lse none() { return {-kInfinity, 0.f}; }
};

}  // namespace ft
