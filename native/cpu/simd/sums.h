// Reductions of one dense line of floats. The order of the additions depends on the length alone.
#pragma once

#include "cpu/simd/vector.h"

namespace ft::cpu::FT_ISA {

// Sums `term(read)`, where `read(line)` gives the next vector of a line, padded with zeros. Short
// blocks are summed in float and their totals in double, so the error does not grow with `count`.
template <class Term>
FT_INLINE double sum_terms(int64_t count, const Term& term) {
  constexpr int64_t kBlock = 32 * kLanes;
  double total = 0;
  for (int64_t i = 0; i < count;) {
    const int64_t end = lesser(i + kBlock, count);
    Floats sums{};
    for (; i + kLanes <= end; i += kLanes) {
      sums += term([=](const float* line) { return load(line + i); });
    }
    if (i < end) {
      sums += term([=](const float* line) { return load_first(line + i, int(end - i), 0.f); });
      i = end;
    }
    total += fold_lanes(sums, [](Floats a, Floats b) { return a + b; });
  }
  return total;
}

inline double sum(const float* x, int64_t count) {
  return sum_terms(count, [=](auto read) { return read(x); });
}

inline double dot(const float* x, const float* y, int64_t count) {
  return sum_terms(count, [=](auto read) { return read(x) * read(y); });
}

// Squares that overflow float are summed again in double.
inline double sum_of_squares(const float* x, int64_t count) {
  double total = dot(x, x, count);
  if (total != kInfinity) return total;
  total = 0;
  for (int64_t i = 0; i < count; ++i) total += double(x[i]) * x[i];
  return total;
}

// Passes over NaN, and is -infinity for an empty line.
inline float largest(const float* x, int64_t count) {
  Floats best = splat(-kInfinity);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) best = larger(best, load(x + i));
  if (i < count) best = larger(best, load_first(x + i, int(count - i), -kInfinity));
  return fold_lanes(best, [](Floats a, Floats b) { return larger(a, b); });
}

}  // namespace ft::cpu::FT_ISA
