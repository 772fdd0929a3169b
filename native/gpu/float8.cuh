// Conversions of several float8 numbers at once, by the chip's instructions where it has them.
// They give what common/float8.h does, but for the sign of NaN.
#pragma once

#include "gpu/pack.cuh"

namespace ft::gpu {

#if (defined(__NVCC__) || defined(__CUDACC_RTC__)) && __CUDA_ARCH__ >= 890

FT_DEVICE uint32_t pack_float8(float a, float b, float c, float d) {
  uint32_t word;
  asm("{.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// Two numbers, into a 16-bit type.
template <class T>
FT_DEVICE uint32_t widen_float8(uint16_t pair) {
  uint32_t word;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(pair));
  if constexpr (kIsSame<T, Float16>) return word;
  return bit_cast<uint32_t>(__float22bfloat162_rn(__half22float2(bit_cast<__half2>(word))));
}

#else

FT_DEVICE uint32_t pack_float8(float a, float b, float c, float d) {
  const auto byte = [](float x) { return uint32_t(to_float8(x).bits); };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

template <class T>
FT_DEVICE uint32_t widen_float8(uint16_t pair) {
  const auto of = [&](int shift) { return T(from_float8({uint8_t(pair >> shift)})); };
  return bit_cast<uint32_t>(Pack<T, 2>{of(0), of(8)});
}

#endif

}  // namespace ft::gpu
