// The 16-bit kernels take a weight as exp2(product * scale + offset), with one fused instruction
// ahead of the exponential. That is good only while the rounding of the offset is small.
//
// So a row whose scores are far from 0 has an origin too. Its scores are rounded to float, as every
// other kernel's are, and the origin is taken from them, exactly, before the fused instruction.
#pragma once

#include "common/lse.h"
#include "gpu/pack.cuh"

namespace ft::gpu {

// Up to here the roundings move a weight by 2^-14 of itself, an eighth of what float16's does.
inline constexpr float kFarScore = 256;

// What a row's scores are measured from.
struct Baseline {
  float origin;  // Is taken from them, in natural-log units.
  float offset;  // Is then added, in base 2.
};

// A positive scale, which commutes with the row's maximum and keeps -infinity.
struct FoldedScale {
  float natural, base_2;

  static FT_INLINE FoldedScale of(float scale) { return {scale, scale * kLog2E}; }

  // The origin is 0 unless the row is far. A row that saw no key gets weights of 0, not NaN.
  static FT_DEVICE Baseline baseline(Lse level) {
    if (level.rounded == -kInfinity) return {0.f, -kInfinity};
    return fabsf(level.rounded) > kFarScore ? Baseline{level.rounded, level.residual * -kLog2E}
                                            : Baseline{0.f, level.rounded * -kLog2E};
  }

  FT_DEVICE float score(float product) const { return __fmul_rn(product, natural); }

  // Gives a function from a product and an origin to the product whose score is less by that.
  FT_DEVICE auto rebaser() const {
    return [scale = natural, inverse = __fdividef(1.f, natural)](float product, float origin) {
      const bool is_far = origin != 0.f;
      return (__fmul_rn(product, is_far ? scale : 1.f) - origin) * (is_far ? inverse : 1.f);
    };
  }

  FT_DEVICE float exponent(float product, float offset) const {
    return fmaf(product, base_2, offset);
  }
};

}  // namespace ft::gpu
