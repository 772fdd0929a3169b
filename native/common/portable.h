// What lets one header serve the host compiler, nvcc, NVRTC, hipcc and hipRTC.
#pragma once

#if defined(__CUDACC_RTC__) || defined(__HIPCC_RTC__)
#define FT_AT_RUN_TIME 1
#else
#define FT_AT_RUN_TIME 0
#endif

#if FT_AT_RUN_TIME  // There are no standard headers, and the maths is built in.
using int32_t = int;
using uint32_t = unsigned;
using uint16_t = unsigned short;
using uint8_t = unsigned char;
using uintptr_t = unsigned long;
#define INT32_MAX 2147483647
#define INT32_MIN (-INT32_MAX - 1)
#define HUGE_VALF __builtin_bit_cast(float, 0x7f800000)
#ifdef __HIPCC_RTC__  // ROCm 6 declares these two itself, and ROCm 7 does not.
using int64_t = long long;
using uint64_t = unsigned long long;
#else
using int64_t = long;
using uint64_t = unsigned long;
#define __builtin_memcpy memcpy
#endif
#else
#include <math.h>

#include <cstddef>
#include <cstdint>
#endif

#if defined(__CUDACC__) || defined(__HIPCC__)
#define FT_INLINE __host__ __device__ __forceinline__
#define FT_DEVICE __device__ __forceinline__
#else
#define FT_INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define FT_ON_GPU 1
#else
#define FT_ON_GPU 0
#endif

namespace ft {

inline constexpr float kInfinity = HUGE_VALF;
inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;

template <class A, class B>
inline constexpr bool kIsSame = false;
template <class T>
inline constexpr bool kIsSame<T, T> = true;

template <bool, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool kCondition, class Then, class Else>
using Conditional = typename Choice<kCondition, Then, Else>::Type;

template <class T>
FT_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FT_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T, class U>
FT_INLINE constexpr T ceil_div(T count, U step) {
  return (count + T(step) - 1) / T(step);
}

template <class T, class U>
FT_INLINE constexpr T round_up(T count, U step) {
  return ceil_div(count, step) * T(step);
}

template <class To, class From>
FT_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "a cast of bits keeps the size");
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace ft
