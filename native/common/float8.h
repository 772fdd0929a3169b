// OCP's e4m3fn: a sign, four bits of exponent biased by 7, and three of fraction. It has no
// infinities, and only the two patterns S.1111.111 are NaN.
#pragma once

#include "common/portable.h"

namespace ft {

struct Float8 {
  uint8_t bits;
};

namespace e4m3 {

inline constexpr uint32_t kNan = 0x7F, kLargest = 0x7E;  // 448
inline constexpr uint32_t kSmallestNormal = 0x08;        // 2^-6
inline constexpr uint32_t kRebias = uint32_t(127 - 7) << 23;
// The last place of 2^14 in a float is 2^-9, which is the step between subnormals.
inline constexpr float kSubnormalBase = 16384.f;

}  // namespace e4m3

FT_INLINE float from_float8(Float8 x) {
  const uint32_t magnitude = x.bits & 0x7Fu;
  const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(magnitude)) * (1.f / 512));
  const uint32_t normal = (magnitude << 20) + e4m3::kRebias;
  const uint32_t number = magnitude < e4m3::kSmallestNormal ? subnormal : normal;
  return bit_cast<float>((magnitude == e4m3::kNan ? 0x7FC00000u : number) | uint32_t(x.bits >> 7)
                                                                                << 31);
}

// Rounds to nearest even. Whatever lies beyond 448, an infinity too, becomes 448.
FT_INLINE Float8 to_float8(float x) {
  const uint32_t word = bit_cast<uint32_t>(x), magnitude = word & 0x7FFFFFFFu;
  const float base = e4m3::kSubnormalBase;
  const uint32_t subnormal =
      bit_cast<uint32_t>(bit_cast<float>(magnitude) + base) - bit_cast<uint32_t>(base);
  const uint32_t normal = (magnitude - e4m3::kRebias + 0x7FFFFu + (magnitude >> 20 & 1u)) >> 20;
  const uint32_t rounded = magnitude < e4m3::kRebias + (1u << 23) ? subnormal : normal;
  const uint32_t number = rounded < e4m3::kLargest ? rounded : e4m3::kLargest;
  return {uint8_t((magnitude > 0x7F800000u ? e4m3::kNan : number) | (word >> 31) << 7)};
}

}  // namespace ft
