// The elementary functions that training spends its time in.
//
// A call into libm stops a loop from vectorising, so the host has its own, which only compute and
// select. Each is good to 2 ulp. The polynomials are minimax fits.
#pragma once

#include "common/portable.h"

namespace ft::elementary {

// The coefficients run from the constant term up. `x` may be a vector.
template <class T, class... Higher>
FT_INLINE T polynomial(T x, float constant, float linear, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return constant + x * linear;
  } else {
    return constant + x * polynomial(x, linear, higher...);
  }
}

#if FT_ON_GPU

FT_INLINE float exp(float x) { return expf(x); }
FT_INLINE float tanh(float x) { return tanhf(x); }
FT_INLINE float erf(float x) { return erff(x); }

// The hardware's own, where subnormal numbers do not matter. NVIDIA's usual forms spend three more
// instructions each on those.
#if defined(__NVCC__) || defined(__CUDACC_RTC__)
FT_INLINE float quick_exp(float x) {
  x *= kLog2E;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FT_INLINE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
FT_INLINE float quick_exp(float x) { return __expf(x); }
FT_INLINE float quick_reciprocal(float x) { return __fdividef(1.f, x); }
#endif

// A division would branch for each value. The quarter keeps the reciprocal a normal number, one
// Newton step rounds it, and the maximum turns the NaN of an infinite divisor into a number.
FT_INLINE float sigmoid(float x) {
  const float divisor = fmaf(expf(-x), 0.25f, 0.25f), near = quick_reciprocal(divisor);
  return 0.25f * fmaf(near, fmaxf(fmaf(-divisor, near, 1.f), -1.f), near);
}

// For an argument that has been rounded: the error grows with its size, as that rounding's does.
FT_INLINE float quick_sigmoid(float x) { return quick_reciprocal(1.f + quick_exp(-x)); }

#else

namespace detail {

// mantissa * 2^exponent, with the mantissa near 1.
struct Power {
  float mantissa;
  int32_t exponent;
};

// For an exponent that a normal float can have.
FT_INLINE float two_to(int32_t exponent) { return bit_cast<float>(uint32_t(exponent + 127) << 23); }

// e^x, for |x| up to a few hundred. A NaN comes out in the mantissa.
FT_INLINE Power split_exp(float x) {
  // Adding this rounds to a whole number, and leaves that number in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  // The high part of ln 2 is short enough that its product with the exponent is exact.
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860682e-6f;
  const float rounded = x * kLog2E + kRounder, whole = rounded - kRounder;
  const float rest = (x - whole * kLn2High) - whole * kLn2Low;
  const float curve =
      polynomial(rest, 0.49999994f, 0.166665211f, 0.0416682623f, 0.00836867187f, 0.00138209667f);
  return {1.f + (rest + rest * rest * curve), int32_t(bit_cast<uint32_t>(rounded) << 10) >> 10};
}

// For an x whose result is a normal float.
FT_INLINE float moderate_exp(float x) {
  const Power power = split_exp(x);
  return power.mantissa * two_to(power.exponent);
}

}  // namespace detail

FT_INLINE float exp(float x) {
  // Past these the result rounds to 0 and to infinity.
  constexpr float kLowest = -104.f, kHighest = 89.f;
  const detail::Power power = detail::split_exp(greater(lesser(x, kHighest), kLowest));
  // Two factors reach the subnormals and infinity. Underflow is slow on x86 and masked scores are
  // common, so their 0 comes from a factor of 0.
  const int32_t half = power.exponent >> 1;
  const float last = x < kLowest ? 0.f : detail::two_to(power.exponent - half);
  return power.mantissa * detail::two_to(half) * last;
}

FT_INLINE float sigmoid(float x) { return 1.f / (1.f + exp(-x)); }
FT_INLINE float quick_exp(float x) { return exp(x); }
FT_INLINE float quick_sigmoid(float x) { return sigmoid(x); }

FT_INLINE float tanh(float x) {
  const float size = lesser(fabsf(x), 10.f), square = size * size;
  const float small = size + size * square *
                                 polynomial(square, -0.333332837f, 0.133314848f, -0.0537429899f,
                                            0.0206490103f, -0.00571535481f);
  const float large = 1.f - 2.f / (detail::moderate_exp(2.f * size) + 1.f);
  return copysignf(size < 0.625f ? small : large, x);
}

FT_INLINE float erf(float x) {
  const float size = lesser(fabsf(x), 4.f);
  const float small =
      size + size * polynomial(size * size, 0.128379166f, -0.376126289f, 0.112836182f,
                               -0.026855126f, 0.00519073382f, -0.000803076138f, 7.92036808e-5f);
  const float log_tail = polynomial(size - 1.f, -1.84960556f, -2.63895988f, -0.843218088f,
                                    -0.0410471484f, 0.00904631894f, -0.00115696806f);
  const float large = 1.f - detail::moderate_exp(log_tail);
  return copysignf(size < 1.f ? small : large, x);
}

#endif

}  // namespace ft::elementary
