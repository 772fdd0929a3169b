// The elementary functions that training spends its time in.
#pragma once

#include <math.h>

#include "common/portable.h"

namespace ft::elementary {

FT_INLINE float exp(float x) { return expf(x); }
FT_INLINE float tanh(float x) { return tanhf(x); }
FT_INLINE float erf(float x) { return erff(x); }

}  // namespace ft::elementary
