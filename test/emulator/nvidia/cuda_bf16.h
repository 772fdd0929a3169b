#pragma once

#include "language.h"

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;
  __nv_bfloat16(float value) {
    const uint32_t word = __float_as_uint(value), dropped = word & 0xffff;
    bits = word >> 16;
    bits = isnan(value) ? 0x7fff : bits + (dropped > 0x8000 || (dropped == 0x8000 && bits % 2));
  }
  operator float() const { return __uint_as_float(uint32_t(bits) << 16); }
};

inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }

inline uint32_t __floats2bfloat162_rn(float low, float high) {
  return uint32_t(__nv_bfloat16(high).bits) << 16 | __nv_bfloat16(low).bits;
}
