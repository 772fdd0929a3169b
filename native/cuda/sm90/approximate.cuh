// The scalar functions of 16-bit mods on Hopper: the special function unit's own forms. They are
// good to more than the inputs are, and they call no subroutine, which would make ptxas serialise
// the wgmmas. Decoding takes them too, since the backward pass must find the same scores.
#pragma once

#include "common/scalar.h"
#include "cuda/sm90/ptx.cuh"

namespace ft::sm90::approximate {

using namespace scalar;

FT_DEVICE float div(float x, float y) { return __fdividef(x, y); }
FT_DEVICE float exp(float x) { return exp2_approx(x * kLog2E); }
FT_DEVICE float log(float x) { return __logf(x); }
FT_DEVICE float rsqrt(float x) { return rsqrtf(x); }
FT_DEVICE float sqrt(float x) { return sqrt_approx(x); }
FT_DEVICE float tanh(float x) { return tanh_approx(x); }
FT_DEVICE float sigmoid(float x) { return div(1.f, 1.f + exp(-x)); }

}  // namespace ft::sm90::approximate
