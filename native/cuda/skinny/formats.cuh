// How each kind of weight becomes an operand of mma.sync.
//
// A lane reads a chunk of 16 bytes, which has `kUnits` units of eight columns. `unit` gives one as
// four pairs of T, without its scale. The columns may come in any order, since a product only sums
// over them, and `arranged` puts a unit of x in that order.
#pragma once

#include "cuda/mma/half.cuh"

namespace ft::skinny {

using Words = gpu::Pack<uint32_t, 4>;

template <class T>
inline constexpr bool kIsFloat16 = kIsSame<T, gpu::Float16>;

FT_DEVICE uint32_t twice(uint32_t bits) { return bits * 0x10001u; }

template <class T>
FT_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (kIsFloat16<T>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// (bits & mask) | others. With two constants, the compiler would take two instructions.
FT_DEVICE uint32_t masked_or(uint32_t bits, uint32_t mask, uint32_t others) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
  return result;
}

// Each hex digit of `choices` picks a byte of a and b, or from 8 on fills a byte with that one's
// sign.
FT_DEVICE uint32_t permuted(uint32_t a, uint32_t b, uint32_t choices) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(choices));
  return result;
}

FT_DEVICE uint32_t low_halves(uint32_t a, uint32_t b) { return permuted(a, b, 0x5410); }
FT_DEVICE uint32_t high_halves(uint32_t a, uint32_t b) { return permuted(a, b, 0x7632); }

template <class T>
struct Plain {
  using Element = T;
  static constexpr int kUnits = 1;
  static constexpr bool kScaled = false, kShifted = false;

  static FT_DEVICE Words unit(const Words& chunk, int, uint32_t) { return chunk; }
  static FT_DEVICE Words arranged(const Words& x) { return x; }
};

// The pairs are columns i and i + 4.
template <class T>
struct Int4 {
  using Element = T;
  static constexpr int kUnits = 4;
  static constexpr bool kScaled = true, kShifted = true;

  static FT_DEVICE Words unit(const Words& chunk, int index, uint32_t zero) {
    // The lowest bits of 1024 in float16, and of 128 in bfloat16, count as units.
    constexpr uint32_t kBase = kIsFloat16<T> ? 0x6400 : 0x4300;
    constexpr uint32_t kOne = kIsFloat16<T> ? 0x3C00 : 0x3F80;
    const uint32_t shift = twice(0x8000 | kBase | (zero & 15));
    Words pairs;
    portable::unrolled<4>([&](int i) {
      const uint32_t biased = masked_or(chunk[index] >> 4 * i, twice(15), twice(kBase));
      pairs[i] = multiply_add_pairs<T>(biased, twice(kOne), shift);
    });
    return pairs;
  }

  static FT_DEVICE Words arranged(const Words& x) {
    return {{low_halves(x[0], x[2]), high_halves(x[0], x[2]), low_halves(x[1], x[3]),
             high_halves(x[1], x[3])}};
  }
};

template <class T>
struct E4m3 {
  using Element = T;
  static constexpr int kUnits = 2;
  static constexpr bool kScaled = true, kShifted = false;

  static FT_DEVICE Words unit(const Words& chunk, int index, uint32_t) {
    // With its exponent in T's lowest exponent bits, a code is its value over 2^8, or over 2^120.
    constexpr int kShift = kIsFloat16<T> ? 7 : 4;
    constexpr uint32_t kGain = kIsFloat16<T> ? 0x5C00 : 0x7B80;
    Words pairs;
    portable::unrolled<4>([&](int i) {
      const uint32_t extended = permuted(chunk[2 * index + i / 2], 0, i % 2 ? 0xB3A2 : 0x9180);
      const uint32_t small = extended << kShift & twice(0x8000 | 0x7F << kShift);
      pairs[i] = multiply_add_pairs<T>(small, twice(kGain), 0);
    });
    if (index == 0 && has_nan(chunk)) pairs[0] = ~0u;  // One is enough for a sum.
    return pairs;
  }

  static FT_DEVICE Words arranged(const Words& x) { return x; }

 private:
  // Only NaN's code carries into its byte's top bit.
  static FT_DEVICE bool has_nan(const Words& chunk) {
    uint32_t carries = 0;
    portable::unrolled<4>([&](int i) { carries |= (chunk[i] & 0x7F7F7F7Fu) + 0x01010101u; });
    return carries & 0x80808080u;
  }
};

}  // namespace ft::skinny
