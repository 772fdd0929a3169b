// One register of floats, in the widest form that this compilation may use.
#pragma once

#include <utility>

#include "common/portable.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

// Precedes a loop whose arrays are each the same or apart, to vectorise it without overlap checks.
#ifdef __clang__
#define FT_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#pragma clang diagnostic ignored "-Wpass-failed"  // Loops that call libm are meant to stay scalar.
#else
#define FT_INDEPENDENT _Pragma("GCC ivdep")
#endif

// Precedes a short loop over an array that must live in registers.
#define FT_UNROLL _Pragma("GCC unroll 16")

namespace ft::cpu::FT_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4, kRegisters = 32;
#else
inline constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

using LaneIndices = std::make_integer_sequence<int, kLanes>;

// Unlike a memcpy, a store of this type tells the compiler that only floats have changed.
typedef float UnalignedFloats __attribute__((vector_size(4 * kLanes), aligned(4)));

FT_INLINE Floats load(const float* from) { return *reinterpret_cast<const UnalignedFloats*>(from); }
FT_INLINE void store(float* to, Floats x) { *reinterpret_cast<UnalignedFloats*>(to) = x; }

FT_INLINE Ints load(const int32_t* from) {
  Ints x;
  __builtin_memcpy(&x, from, sizeof(x));
  return x;
}

// Subtracting zero keeps every value, even -0, so it compiles to nothing.
FT_INLINE Floats splat(float x) { return x - Floats{}; }

template <int... kLane>
FT_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

FT_INLINE Ints lane_numbers() { return lane_numbers(LaneIndices{}); }

// Reads only the first `count` lanes, fewer than kLanes, and gives `rest` for the others.
FT_INLINE Floats load_first(const float* from, int count, float rest) {
#if defined(__AVX512F__)
  return _mm512_mask_loadu_ps(splat(rest), __mmask16((1u << count) - 1), from);
#elif defined(__AVX2__)
  const Ints wanted = lane_numbers() < count;
  return wanted ? Floats(_mm256_maskload_ps(from, __m256i(wanted))) : splat(rest);
#else
  return Floats{count > 0 ? from[0] : rest, count > 1 ? from[1] : rest, count > 2 ? from[2] : rest,
                rest};
#endif
}

// Keeps `best` where `x` is NaN.
FT_INLINE Floats larger(Floats best, Floats x) { return x > best ? x : best; }

// Lane i of the result is lane kSource[i] of `a` followed by `b`.
template <int... kSource>
FT_INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource...);
#else
  return __builtin_shuffle(a, b, Ints{kSource...});
#endif
}

template <int kDistance, int... kLane>
FT_INLINE Floats swap_lanes(Floats x, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane ^ kDistance)...>(x, x);
}

// Combines all the lanes, as a tree.
template <int kDistance = kLanes / 2, class Combine>
FT_INLINE float fold_lanes(Floats x, Combine combine) {
  x = combine(x, swap_lanes<kDistance>(x, LaneIndices{}));
  if constexpr (kDistance > 1) return fold_lanes<kDistance / 2>(x, combine);
  return x[0];
}

template <int kSize, int... kLane>
FT_INLINE void swap_corners(Floats& upper, Floats& lower, std::integer_sequence<int, kLane...>) {
  const Floats a = upper, b = lower;
  upper = shuffle<(kLane & kSize ? kLanes + kLane - kSize : kLane)...>(a, b);
  lower = shuffle<(kLane & kSize ? kLanes + kLane : kLane + kSize)...>(a, b);
}

// Swaps the two off-diagonal quarters, then does the same within every quarter.
template <int kSize = kLanes / 2>
FT_INLINE void transpose(Floats (&rows)[kLanes]) {
  FT_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if (!(row & kSize)) swap_corners<kSize>(rows[row], rows[row | kSize], LaneIndices{});
  }
  if constexpr (kSize > 1) transpose<kSize / 2>(rows);
}

template <class T>
FT_INLINE void fill(T* to, int64_t count, T value) {
  for (int64_t i = 0; i < count; ++i) to[i] = value;
}

}  // namespace ft::cpu::FT_ISA
