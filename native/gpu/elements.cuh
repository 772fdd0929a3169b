// Loads and stores of elements whose dtype is known at run time. These kernels wait on memory, so a
// uniform branch on the dtype costs nothing, and spares an instantiation for each mix of dtypes.
#pragma once

#include <algorithm>
#include <type_traits>

#include "gpu/kernels.h"
#include "gpu/pack.cuh"
#include "gpu/report.cuh"
#include "gpu/squares.cuh"
#include "gpu/values.cuh"

namespace ft::gpu {

inline constexpr int kThreads = 256;

FT_DEVICE int64_t thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
inline Grid thread_for_each(int64_t count) { return {ceil_div(count, kThreads), kThreads}; }

// Calls `visit` with a value of the C++ type that stores `dtype`. Only `kBytes` adds the 8-bit
// integers, so that the kernels on floats do not carry them.
template <bool kBytes = false, class Visitor>
FT_DEVICE void with_element(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::Float32:
      return visit(float{});
    case DType::Float16:
      return visit(Float16{});
    case DType::BFloat16:
      return visit(BFloat16{});
    case DType::Int32:
      return visit(int32_t{});
    case DType::Bool:
      return visit(bool{});
    case DType::UInt8:
      if constexpr (kBytes) visit(uint8_t{});
      return;
    case DType::Int8:
      if constexpr (kBytes) visit(int8_t{});
      return;
    case DType::Float8:  // Its copies have a kernel of their own, so that no other carries it.
      return;
  }
}

// The same for a dtype that is known to be computed on as `T`. The others then take no code.
template <class T, class Visitor>
FT_DEVICE void with_element_like(DType dtype, Visitor visit) {
  with_element<kIsInteger<T>>(dtype, [&](auto element) {
    if constexpr (kIsInteger<decltype(element)> == kIsInteger<T>) visit(element);
  });
}

// Elements `index` onwards. For a width above 1 they must be aligned as `is_wide` requires.
template <int kWidth = 1, class T = float, bool kBytes = kIsInteger<T>>
FT_DEVICE Pack<T, kWidth> load(const Array& array, int64_t index) {
  Pack<T, kWidth> result;
  with_element<kBytes>(array.dtype, [&](auto element) {
    using Stored = decltype(element);
    const auto stored = *reinterpret_cast<const Pack<Stored, kWidth>*>(
        static_cast<const Stored*>(array.data) + index);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) result[i] = convert<T>(stored[i]);
  });
  return result;
}

template <int kWidth>
FT_DEVICE Pack<float, kWidth> load_or(const Array& optional, int64_t index, float otherwise) {
  return optional.data ? load<kWidth>(optional, index) : Pack<float, kWidth>::of(otherwise);
}

template <class Stored, class T, int kWidth>
FT_DEVICE void store_as(Stored* to, const Pack<T, kWidth>& pack) {
  const auto stored = values::narrowed<Stored, kWidth>(pack);
  if constexpr (sizeof(stored) >= 8) {
    store_words(to, bit_cast<Pack<uint32_t, sizeof(stored) / 4>>(stored));
  } else {
    *reinterpret_cast<Pack<Stored, kWidth>*>(to) = stored;
  }
}

template <class T, int kWidth, bool kBytes = kIsInteger<T>>
FT_DEVICE void store(const Array& array, int64_t index, const Pack<T, kWidth>& pack) {
  with_element<kBytes>(array.dtype, [&](auto element) {
    store_as(static_cast<decltype(element)*>(array.data) + index, pack);
  });
}

template <class T>
FT_DEVICE void store_one(const Array& array, int64_t index, T value) {
  store(array, index, Pack<T, 1>{{value}});
}

// Whether runs of `length` elements from these addresses can move kWide at a time.
template <class... Pointers>
FT_INLINE bool is_wide(int64_t length, Pointers... pointers) {
  return length % kWide == 0 && ((reinterpret_cast<uintptr_t>(pointers) % 16 == 0) && ...);
}

template <int kValue>
using Int = std::integral_constant<int, kValue>;

template <class Visitor>
void with_width(bool wide, Visitor visit) {
  wide ? visit(Int<kWide>{}) : visit(Int<1>{});
}

// Combines a value over a team, which is a warp or the block, in a fixed order. All get the result.
template <int kTeam, class Combine>
FT_DEVICE float across_team(float value, Combine combine) {
  static_assert(kTeam == kWarpSize || kTeam >= kThreads, "a team is a warp or a block");
#pragma unroll
  for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2)
    value = combine(value, shuffle_xor(value, lanes));
  if constexpr (kTeam > kWarpSize) {
    __shared__ float of_warp[kTeam / kWarpSize];
    __syncthreads();
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < kTeam / kWarpSize; ++warp) value = combine(value, of_warp[warp]);
  }
  return value;
}

template <int kTeam>
FT_DEVICE float team_sum(float value) {
  return across_team<kTeam>(value, [](float a, float b) { return a + b; });
}

// Of sums as `Squares` holds them.
template <int kTeam>
FT_DEVICE float team_squares(float sum) {
  return across_team<kTeam>(sum, [](float a, float b) { return Squares::of(a, b); });
}

}  // namespace ft::gpu
