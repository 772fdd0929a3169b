// Elements in registers, and conversions between their types. Generated kernels include this too.
#pragma once

#include "common/dtype.h"

#ifdef __HIP_PLATFORM_AMD__
#include "hip/intrinsics.cuh"
#else
#include "cuda/intrinsics.cuh"
#endif

namespace ft::gpu {

// The elements that a thread moves at once where alignment allows.
inline constexpr int kWide = 8;

template <class T>
inline constexpr bool kIsInteger =
    kIsSame<T, int32_t> || kIsSame<T, bool> || kIsSame<T, uint8_t> || kIsSame<T, signed char>;

template <class To, class From>
FT_DEVICE To convert(From value) {
  if constexpr (kIsInteger<To> && kIsInteger<From>) {
    return To(value);
  } else if constexpr (kIsInteger<To> && !kIsSame<To, bool>) {
    return To(truncate_to_int(float(value)));
  } else {
    return To(float(value));
  }
}

template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Pack {
  T values[kWidth];

  FT_DEVICE T& operator[](int i) { return values[i]; }
  FT_DEVICE const T& operator[](int i) const { return values[i]; }

  static FT_DEVICE Pack of(T value) {
    Pack pack;
    for (T& slot : pack.values) slot = value;
    return pack;
  }
};

}  // namespace ft::gpu
