#pragma once

#include "common/enums.h"

namespace ft {

// A Bool is one byte, 0 or 1. UInt8 and Int8 are computed on as Int32 is, and a store keeps the low
// bits. Float8 is only stored: no kernels take it but copies and AttentionForward.
FT_INLINE constexpr int size_of(DType dtype) {
  if (dtype >= DType::Bool) return 1;
  return dtype == DType::Float16 || dtype == DType::BFloat16 ? 2 : 4;
}

// Of the dtypes that kernels compute on, which leaves out Float8.
FT_INLINE constexpr bool is_floating(DType dtype) { return dtype <= DType::BFloat16; }

// Drops the fraction, saturates, and sends NaN to 0, as GPUs do.
FT_INLINE int32_t truncate_to_int(float x) {
  return x >= 2147483648.f ? INT32_MAX : x <= -2147483648.f ? INT32_MIN : x == x ? int32_t(x) : 0;
}

// Dense elements whose type is known at run time. Null `data` stands for an argument left out.
struct Array {
  void* data;
  DType dtype;
};

}  // namespace ft
