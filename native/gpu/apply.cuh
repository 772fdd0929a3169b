// The scalar functions, as generated kernels call them.
#pragma once

#include "common/scalar.h"
#include "gpu/pack.cuh"

namespace ft::gpu {

// Sums and products round as they do between kernels: a fused multiply-add would leave x y - x y
// other than 0.
template <ScalarFunction kFunction, class T>
FT_DEVICE T apply_one(T a, T b = {}, T c = {}) {
  if constexpr (!kIsInteger<T> && kFunction == ScalarFunction::add)
    return __fadd_rn(a, b);
  else if constexpr (!kIsInteger<T> && kFunction == ScalarFunction::sub)
    return __fsub_rn(a, b);
  else if constexpr (!kIsInteger<T> && kFunction == ScalarFunction::mul)
    return __fmul_rn(a, b);
  else
    return Functor<kFunction>::apply(a, b, c);
}

}  // namespace ft::gpu
