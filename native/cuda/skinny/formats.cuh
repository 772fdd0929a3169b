// How each kind of weight becomes an operand of mma.sync.
//
// A lane reads a chunk of 16 bytes, which has `kUnits` units of eight columns. `unit` gives one as
// four pairs of T, without its scale and divided by `kGain`. The columns may come in any order,
// since a product only sums over them, and `arranged` puts a unit of x in that order. `offset_of`
// turns a zero point into what `unit` adds.
#pragma once

#include "cuda/mma/half.cuh"

namespace ft::skinny {

using Words = gpu::Pack<uint32_t, 4>;

template <class T>
inline constexpr bool kIsFloat16 = kIsSame<T, gpu::Float16>;

FT_DEVICE uint32_t twice(uint32_t bits) { return bits * 0x10001u; }

using gpu::multiply_add_pairs;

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
  static constexpr float kGain = 1.f;

  static FT_DEVICE uint32_t offset_of(uint32_t) { return 0; }
  static FT_DEVICE Words unit(const Words& chunk, int, uint32_t) { return chunk; }
  static FT_DEVICE Words arranged(Words x) { return x; }
};

// The pairs are columns i and i + 4.
template <class T>
struct Int4 {
  using Element = T;
  static constexpr int kUnits = 4;
  static constexpr bool kScaled = true, kShifted = true;
  static constexpr float kGain = kIsFloat16<T> ? 512.f : 64.f;

  // The lowest byte of a T counts its smallest subnormal, so neither of its codes needs a shift.
  // These multiply the low code and the high: T's largest power of two, and a sixteenth of that.
  static constexpr uint32_t kLow = kIsFloat16<T> ? 0x7800 : 0x7F00;
  static constexpr uint32_t kHigh = kIsFloat16<T> ? 0x6800 : 0x7D00;

  static FT_DEVICE uint32_t offset_of(uint32_t zero) {
    return multiply_add_pairs<T>(twice(zero & 15), twice(0x8000 | kLow), 0);
  }

  static FT_DEVICE Words unit(const Words& chunk, int index, uint32_t offset) {
    Words pairs;
    portable::unrolled<2>([&](int i) {
      const uint32_t bytes = chunk[index] >> 8 * i;
      pairs[2 * i] = multiply_add_pairs<T>(bytes & twice(0x0F), twice(kLow), offset);
      pairs[2 * i + 1] = multiply_add_pairs<T>(bytes & twice(0xF0), twice(kHigh), offset);
    });
    return pairs;
  }

  static FT_DEVICE Words arranged(Words x) {
    return {{low_halves(x[0], x[2]), high_halves(x[0], x[2]), low_halves(x[1], x[3]),
             high_halves(x[1], x[3])}};
  }
};

template <class T>
struct E4m3 {
  using Element = T;
  static constexpr int kUnits = 2;
  static constexpr bool kScaled = true, kShifted = false;
  static constexpr float kGain = 1.f;

  static FT_DEVICE uint32_t offset_of(uint32_t) { return 0; }

  static FT_DEVICE Words unit(const Words& chunk, int index, uint32_t) {
    // With its exponent in T's lowest exponent bits, a code is its value over 2^8, or over 2^120.
    constexpr int kShift = kIsFloat16<T> ? 7 : 4;
    constexpr uint32_t kFactor = kIsFloat16<T> ? 0x5C00 : 0x7B80;
    Words pairs;
    portable::unrolled<4>([&](int i) {
      const uint32_t extended = permuted(chunk[2 * index + i / 2], 0, i % 2 ? 0xB3A2 : 0x9180);
      const uint32_t small = extended << kShift & twice(0x8000 | 0x7F << kShift);
      pairs[i] = multiply_add_pairs<T>(small, twice(kFactor), 0);
    });
    if (index == 0 && has_nan(chunk)) pairs[0] = ~0u;  // One is enough for a sum.
    return pairs;
  }

  static FT_DEVICE Words arranged(Words x) { return x; }

 private:
  // Only NaN's code carries into its byte's top bit.
  static FT_DEVICE bool has_nan(const Words& chunk) {
    uint32_t carries = 0;
    portable::unrolled<4>([&](int i) { carries |= (chunk[i] & 0x7F7F7F7Fu) + 0x01010101u; });
    return carries & 0x80808080u;
  }
};

// Adds the products of one unit of two rows of A, for each quad, with B's.
template <class T>
FT_DEVICE void add_unit(float (&sums)[2][2], const Words& top, const Words& bottom,
                        const Words& b) {
  portable::unrolled<2>([&](int i) {
    mma::multiply_add_16x8x16<T>(sums[0], sums[1],
                                 {{top[2 * i], top[2 * i + 1]}, {bottom[2 * i], bottom[2 * i + 1]}},
                                 {b[2 * i], b[2 * i + 1]});
  });
}

}  // namespace ft::skinny
