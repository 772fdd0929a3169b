#pragma once

#include "common/portable.h"

namespace ft {

// A sum of floats in fixed point, wide enough for any of them. Integers add to the same bits in any
// order, so threads can share one and still repeat their result. It starts zeroed.
struct ExactSum {
  static constexpr int kDigits = 9;

  // In base 2^32, from 2^-149 up. Carries stay in the upper halves, which hold 2^31 terms' worth.
  int64_t digits[kDigits];
  int64_t non_finite;

  // add_to(word, amount) must be atomic.
  template <class AddTo>
  FT_INLINE void add(float term, AddTo add_to) {
    const uint32_t bits = bit_cast<uint32_t>(term), exponent = bits >> 23 & 0xff;
    if (exponent == 0xff) return add_to(non_finite, 1);
    const uint32_t place = exponent ? exponent - 1 : 0;
    const int64_t wide = int64_t((bits & 0x7fffff) | (exponent ? 0x800000 : 0)) << place % 32;
    const int64_t sign = term < 0 ? -1 : 1;
    add_to(digits[place / 32], sign * (wide & 0xffffffff));
    if (wide >> 32) add_to(digits[place / 32 + 1], sign * (wide >> 32));
  }

  FT_INLINE float total() const {
    if (non_finite) return bit_cast<float>(0x7fc00000);
    double sum = 0;
    for (int i = kDigits - 1; i >= 0; --i) sum = sum * 0x1p32 + double(digits[i]);
    return float(sum * 0x1p-149);
  }
};

}  // namespace ft
