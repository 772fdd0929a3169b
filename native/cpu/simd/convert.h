// The element types, and conversions between them and the two that arithmetic uses.
#pragma once

#include <type_traits>

#include "common/dtype.h"
#include "common/float8.h"
#include "cpu/simd/vector.h"

namespace ft::cpu::FT_ISA {

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};
enum class UInt8 : uint8_t {};
using Bool = uint8_t;

template <class T>
inline constexpr bool kIsFloating =
    !std::is_integral_v<T> && !std::is_same_v<std::remove_cv_t<T>, UInt8>;

// Calls `visit` with the array's data as a pointer to its own element type.
template <class Visitor>
FT_INLINE void with_elements(Array array, const Visitor& visit) {
  switch (array.dtype) {
    case DType::Float32:
      return visit(static_cast<float*>(array.data));
    case DType::Float16:
      return visit(static_cast<Float16*>(array.data));
    case DType::BFloat16:
      return visit(static_cast<BFloat16*>(array.data));
    case DType::Int32:
      return visit(static_cast<int32_t*>(array.data));
    case DType::Bool:
      return visit(static_cast<Bool*>(array.data));
    case DType::Float8:
      return visit(static_cast<Float8*>(array.data));
    case DType::UInt8:
      return visit(static_cast<UInt8*>(array.data));
    case DType::Int8:
      return visit(static_cast<int8_t*>(array.data));
  }
}

// The bits of the 16-bit formats. `Bits` and `Real` are uint32_t and float, or vectors of them.
// Narrowing rounds to nearest even.
namespace bits {

inline constexpr uint32_t kSign = 0x80000000u, kInfinite = 0x7F800000u;
inline constexpr uint32_t kRebias = uint32_t(127 - 15) << 23;
// The last place of 0.5f is 2^-24, which is the step between subnormal float16s.
inline constexpr uint32_t kOneHalf = 0x3F000000u;

template <class Real, class Bits>
FT_INLINE Real from_float16(Bits half) {
  const Bits magnitude = half & 0x7FFFu;
  const Bits subnormal = bit_cast<Bits>(bit_cast<Real>(magnitude | kOneHalf) - 0.5f);
  const Bits normal = (magnitude << 13) + kRebias;
  const Bits finite = magnitude < 0x400u ? subnormal : normal;
  return bit_cast<Real>((magnitude < 0x7C00u ? finite : normal | kInfinite) | (half >> 15) << 31);
}

template <class Bits, class Real>
FT_INLINE Bits to_float16(Real x) {
  const Bits word = bit_cast<Bits>(x), magnitude = word & ~kSign;
  const Bits subnormal = bit_cast<Bits>(bit_cast<Real>(magnitude) + 0.5f) - kOneHalf;
  const Bits normal = (magnitude - kRebias + 0xFFFu + (magnitude >> 13 & 1u)) >> 13;
  const Bits finite = magnitude < kRebias + (1u << 23) ? subnormal : normal;
  const Bits infinite = Bits{} + 0x7C00u;
  const Bits number = finite < infinite ? finite : infinite;
  return (magnitude > kInfinite ? infinite | 0x200u : number) | (word >> 31) << 15;
}

template <class Bits, class Real>
FT_INLINE Bits to_bfloat16(Real x) {
  const Bits word = bit_cast<Bits>(x);
  // Rounding could carry a NaN's payload away, so a NaN is made quiet and cut short instead.
  return (x == x ? word + 0x7FFFu + (word >> 16 & 1u) : word | 0x400000u) >> 16;
}

}  // namespace bits

template <class To, class From>
FT_INLINE To convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (std::is_same_v<From, Float16>) {
    return convert<To>(bits::from_float16<float>(uint32_t(x)));
  } else if constexpr (std::is_same_v<From, BFloat16>) {
    return convert<To>(bit_cast<float>(uint32_t(x) << 16));
  } else if constexpr (std::is_same_v<From, Float8>) {
    return convert<To>(from_float8(x));
  } else if constexpr (std::is_same_v<From, UInt8>) {
    return convert<To>(int32_t(x));
  } else if constexpr (std::is_same_v<To, UInt8>) {
    return UInt8(uint8_t(convert<int32_t>(x)));
  } else if constexpr (std::is_same_v<To, Float8>) {
    return to_float8(float(x));
  } else if constexpr (std::is_same_v<To, Float16>) {
    return Float16(bits::to_float16<uint32_t>(float(x)));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return BFloat16(bits::to_bfloat16<uint32_t>(float(x)));
  } else if constexpr (std::is_same_v<To, Bool>) {
    return x != 0;
  } else if constexpr (std::is_integral_v<To> && std::is_same_v<From, float>) {
    return To(truncate_to_int(x));
  } else {
    return To(x);
  }
}

FT_INLINE HalfWords load_half_words(const void* from) {
  HalfWords halves;
  __builtin_memcpy(&halves, from, sizeof(halves));
  return halves;
}

FT_INLINE void store_half_words(void* to, HalfWords halves) {
  __builtin_memcpy(to, &halves, sizeof(halves));
}

// The AVX-512 intrinsics here take a full mask, as the plain ones draw a false warning from GCC 12.
inline constexpr uint16_t kAllLanes = 0xFFFF;

// GCC would split the portable form into two half-width conversions.
FT_INLINE Words zero_extend(HalfWords halves) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(kAllLanes, __m256i(halves)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

FT_INLINE Floats load(const BFloat16* from) {
  return Floats(zero_extend(load_half_words(from)) << 16);
}

FT_INLINE void store(BFloat16* to, Floats x) {
  store_half_words(to, __builtin_convertvector(bits::to_bfloat16<Words>(x), HalfWords));
}

FT_INLINE Floats load(const Float16* from) {
  const HalfWords halves = load_half_words(from);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(kAllLanes, __m256i(halves));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(halves));
#else
  return bits::from_float16<Floats>(zero_extend(halves));
#endif
}

FT_INLINE void store(Float16* to, Floats x) {
#if defined(__AVX512F__)
  store_half_words(to, HalfWords(_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT)));
#elif defined(__AVX2__)
  store_half_words(to, HalfWords(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)));
#else
  store_half_words(to, __builtin_convertvector(bits::to_float16<Words>(x), HalfWords));
#endif
}

FT_INLINE Floats load(const Float8* from) {
  float values[kLanes];
  for (int i = 0; i < kLanes; ++i) values[i] = from_float8(from[i]);
  return load(values);
}

FT_INLINE void store(Float8* to, Floats x) {
  for (int i = 0; i < kLanes; ++i) to[i] = to_float8(x[i]);
}

// Converts a dense line into another that it does not overlap.
template <class To, class From>
FT_INLINE void convert_line(To* to, const From* from, int64_t count) {
  if constexpr (kIsFloating<To> && kIsFloating<From>) {
    if (count >= kLanes) {
      // The last vector steps back to end with the line, which spares a scalar tail.
      for (int64_t next = 0; next < count; next += kLanes) {
        const int64_t i = lesser(next, count - kLanes);
        store(to + i, load(from + i));
      }
      return;
    }
  }
  FT_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
}

}  // namespace ft::cpu::FT_ISA
