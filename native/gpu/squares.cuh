// Sums of squares that go on past float's range, so that values of 1e20 still have a norm.
#pragma once

#include "common/scalar.h"
#include "gpu/pack.cuh"

namespace ft::gpu {

// A sum is held in one float: as it is where it fits, and otherwise as minus the sum of the squares
// of the values times kShrink.
struct Squares {
  static constexpr float kStart = 0.f, kShrink = 0x1p-80f;

  // Of one thread's values. `walk(visit)` calls `visit` with each, and is repeated on an overflow.
  template <class Walk>
  static FT_DEVICE float over(Walk walk) {
    float sum = 0.f;
    walk([&](float value) { sum += value * value; });
    if (sum < kInfinity) return sum;
    sum = 0.f;
    walk([&](float value) { sum -= (value * kShrink) * (value * kShrink); });
    return sum;
  }

  static FT_DEVICE float of(float a, float b) {
    const bool fits = (a >= 0) & (b >= 0) & (a + b < kInfinity);
    return fits ? a + b : shrunk(a) + shrunk(b);
  }

  static FT_DEVICE float total(float sum) { return sum < 0 ? kInfinity : sum; }
  static FT_DEVICE float root(float sum) { return sqrtf(fabsf(sum)) / (sum < 0 ? kShrink : 1.f); }

  // 1 / sqrt(sum / count + epsilon)
  static FT_DEVICE float inverse_root_mean(float sum, float count, float epsilon) {
    const float unit = sum < 0 ? kShrink : 1.f;
    return scalar::rsqrt(fabsf(sum) / count + epsilon * unit * unit) * unit;
  }

 private:
  static FT_DEVICE float shrunk(float sum) { return sum < 0 ? sum : -sum * kShrink * kShrink; }
};

}  // namespace ft::gpu
