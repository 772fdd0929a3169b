#pragma once

#include "language.h"

using __half = _Float16;

inline uint32_t __floats2half2_rn(float low, float high) {
  using emulator::bits_as;
  return uint32_t(bits_as<uint16_t>(__half(high))) << 16 | bits_as<uint16_t>(__half(low));
}
