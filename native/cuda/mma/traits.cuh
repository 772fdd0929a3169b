// The MMA trait for each generation of chip and each element type.
#pragma once

#include "cuda/mma/fma.cuh"
#include "cuda/mma/half.cuh"
#include "cuda/mma/tf32.cuh"

namespace ft::mma {

// For sm_80 and later.
template <class T>
using Ampere = Conditional<kIsSame<T, float>, AmpereFloat, AmpereHalf<T>>;

template <class T>
using Turing = Conditional<kIsSame<T, gpu::Float16>, TuringHalf, TuringFma<T>>;

}  // namespace ft::mma
