// The arithmetic of generated kernels, as lib/ir/emitter.ts writes it.
//
// A value is one number, or a number for each of a thread's lanes. Every function takes either, and
// gives one number if all its operands are.
#pragma once

#include "common/scalar.h"
#include "gpu/pack.cuh"
#include "gpu/report.cuh"

namespace ft::gpu::values {

template <class T>
inline constexpr bool kIsHalf = kIsSame<T, Float16> || kIsSame<T, BFloat16>;

template <class T>
using Computed = Conditional<kIsInteger<T>, int32_t, float>;

// Lanes whose values a 16-bit type holds exactly, in two forms. The compiler drops the one that
// nothing reads.
template <class T, int kCount>
struct Halves {
  Pack<uint32_t, kCount / 2> pairs;
  Pack<float, kCount> floats;

  FT_DEVICE float operator[](int i) const { return floats[i]; }
};

template <class Value>
struct Form {
  using Element = Value;
  static constexpr int kLanes = 0;
};
template <class T, int kCount>
struct Form<Pack<T, kCount>> {
  using Element = T;
  static constexpr int kLanes = kCount;
};
template <class T, int kCount>
struct Form<Halves<T, kCount>> : Form<Pack<T, kCount>> {};

// Values that have lanes have equally many.
template <class... Values>
inline constexpr int kLanesOf = (Form<Values>::kLanes | ...);

template <class T, class... Values>
inline constexpr bool kAllAre = (kIsSame<typename Form<Values>::Element, T> && ...);

template <class Value>
FT_DEVICE auto lane(const Value& value, int i) {
  if constexpr (kLanesOf<Value> > 0) {
    return value[i];
  } else {
    return Computed<Value>(value);
  }
}

template <class Function, class... Values>
FT_DEVICE auto each(Function function, const Values&... operands) {
  if constexpr (kLanesOf<Values...> > 0) {
    Pack<decltype(function(lane(operands, 0)...)), kLanesOf<Values...>> result;
#pragma unroll
    for (int i = 0; i < kLanesOf<Values...>; ++i) result[i] = function(lane(operands, i)...);
    return result;
  } else {
    return function(lane(operands, 0)...);
  }
}

// The value of elements as memory holds them.
template <class T, int kCount>
FT_DEVICE auto widened(const Pack<T, kCount>& stored) {
  if constexpr (kIsHalf<T> && kCount > 1) {
    Halves<T, kCount> result{bit_cast<Pack<uint32_t, kCount / 2>>(stored)};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t pair = result.pairs[i / 2];
      result.floats[i] = kIsSame<T, Float16>
                             ? float(stored[i])
                             : bit_cast<float>(i % 2 ? pair & 0xFFFF0000u : pair << 16);
    }
    return result;
  } else {
    return each([](T element) { return Computed<T>(element); }, stored);
  }
}

template <class T>
FT_DEVICE auto widened(T stored) {
  return Conditional<kIsHalf<T>, T, Computed<T>>(stored);
}

// `kCount` elements as memory would hold them.
template <class Stored, int kCount, class Value>
FT_DEVICE Pack<Stored, kCount> narrowed(const Value& value) {
  if constexpr (kIsSame<Value, Halves<Stored, kCount>>) {
    return bit_cast<Pack<Stored, kCount>>(value.pairs);
  } else if constexpr (kIsSame<Value, Stored>) {
    return Pack<Stored, kCount>::of(value);
#if __CUDA_ARCH__ >= 800
  } else if constexpr (kIsHalf<Stored> && kCount % 2 == 0) {
    // The instruction for two floats is several times as fast as that for one.
    Pack<uint32_t, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float low = lane(value, i), high = lane(value, i + 1);
      pairs[i / 2] = kIsSame<Stored, Float16>
                         ? bit_cast<uint32_t>(__floats2half2_rn(low, high))
                         : bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    }
    return bit_cast<Pack<Stored, kCount>>(pairs);
#endif
  } else {
    Pack<Stored, kCount> stored;
#pragma unroll
    for (int i = 0; i < kCount; ++i) stored[i] = convert<Stored>(lane(value, i));
    return stored;
  }
}

// What storing `value` and loading it again would give.
template <class Stored, class Value>
FT_DEVICE auto rounded(const Value& value) {
  if constexpr (kIsHalf<Stored> && kAllAre<Stored, Value>) {
    return value;
  } else if constexpr (kLanesOf<Value> > 0) {
    return widened(narrowed<Stored, kLanesOf<Value>>(value));
  } else {
    return widened(convert<Stored>(lane(value, 0)));
  }
}

template <class T, class Value>
FT_DEVICE auto converted(const Value& value) {
  return each([](auto number) { return convert<T>(number); }, value);
}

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

// With the divisor's reciprocal, one correction gives the rounded quotient (Brisebarre, Muller and
// Raina, 2004), so long as nothing underflows or overflows.
template <class Value>
FT_DEVICE auto divide_lanes(const Value& values, float divisor) {
  const float reciprocal = 1.f / divisor;
  float least = fabsf(divisor), most = least;
#pragma unroll
  for (int i = 0; i < kLanesOf<Value>; ++i)
    least = fminf(least, fabsf(values[i])), most = fmaxf(most, fabsf(values[i]));
  if (least < 0x1p-50f || most > 0x1p50f)
    return each([&](float value) { return value / divisor; }, values);
  return each(
      [&](float value) {
        const float near = __fmul_rn(value, reciprocal);
        return fmaf(fmaf(-divisor, near, value), reciprocal, near);
      },
      values);
}

template <ScalarFunction kFunction, class T, class First, class... Rest>
FT_DEVICE auto apply(const First& first, const Rest&... rest) {
  if constexpr (kFunction == ScalarFunction::copy) {
    return first;
  } else if constexpr (kFunction == ScalarFunction::div && kLanesOf<First> > kLanesOf<T, Rest...>) {
    return divide_lanes(first, lane(rest, 0)...);
  } else {
    return each([](auto... numbers) { return apply_one<kFunction, T>(T(numbers)...); }, first,
                rest...);
  }
}

template <class A, class B, class C>
FT_DEVICE auto multiply_add(const A& a, const B& b, const C& c) {
  return each([](float x, float y, float z) { return fmaf(x, y, z); }, a, b, c);
}

#if __CUDA_ARCH__ >= 800
// A sum, difference, product or negation of 16-bit values, two at a time. Rounding to float first
// would give the same bits, since float has more than twice their precision.
template <ScalarFunction kFunction, class T, int kCount>
FT_DEVICE auto apply_in_pairs(const Pack<T, kCount>& first, const Pack<T, kCount>& second = {}) {
  using F = ScalarFunction;
  using Pairs = Pack<uint32_t, kCount / 2>;
  constexpr uint32_t kOnes = kIsSame<T, Float16> ? 0x3C003C00 : 0x3F803F80, kSigns = 0x80008000;
  const auto one_pair = [](uint32_t x, uint32_t y) {
    return kFunction == F::add ? multiply_add_pairs<T>(y, kOnes, x)
           : kFunction == F::sub
               ? multiply_add_pairs<T>(y, kOnes | kSigns, x)
               : multiply_add_pairs<T>(x, kFunction == F::mul ? y : kOnes | kSigns, kSigns);
  };
  return widened(
      bit_cast<Pack<T, kCount>>(each(one_pair, bit_cast<Pairs>(first), bit_cast<Pairs>(second))));
}
#endif

// `rounded<Stored>(apply(...))`, in float. Where the operands are of that type, it takes fewer
// instructions.
template <ScalarFunction kFunction, class Stored, class... Values>
FT_DEVICE auto apply_rounded(const Values&... operands) {
  using F = ScalarFunction;
  constexpr int kCount = kLanesOf<Values...>;
  constexpr bool kKeepsType = kCount > 0 && kIsHalf<Stored> && kAllAre<Stored, Values...>;
  if constexpr (kKeepsType &&
                (kFunction == F::minimum || kFunction == F::maximum || kFunction == F::abs)) {
    const auto floats = apply<kFunction, float>(operands...);
    return Halves<Stored, kCount>{rounded<Stored>(floats).pairs, floats};
#if __CUDA_ARCH__ >= 800
  } else if constexpr (kKeepsType && (kFunction == F::add || kFunction == F::sub ||
                                      kFunction == F::mul || kFunction == F::neg)) {
    return apply_in_pairs<kFunction>(narrowed<Stored, kCount>(operands)...);
#endif
  } else {
    return rounded<Stored>(apply<kFunction, float>(operands...));
  }
}

using Faults = Fault*;

// Passes on the `result` of an int32 function, and reports what is wrong with it.
template <ScalarFunction kFunction, class... Operands>
FT_DEVICE int32_t checked(int32_t result, Fault* record, Operands... operands) {
  report(record, fault_of<kFunction>(operands...));
  return result;
}

FT_DEVICE int32_t checked_index(int32_t index, int32_t limit, Fault* record) {
  if (index < 0 || index >= limit) report(record, {Fault::Index, index, limit});
  return index;
}

// Division by a size, of a number under 2^31, as one product (Granlund and Montgomery, 1994).
// lib/ir/emitter.ts works out the fields.
struct Divisor {
  int64_t size;
  uint32_t multiplier, shift;

  // Divides `whole`, and gives the remainder.
  FT_DEVICE uint32_t take_digit(uint32_t& whole) const {
    const uint32_t quotient = (__umulhi(whole, multiplier) + whole) >> shift;
    const uint32_t digit = whole - quotient * uint32_t(size);
    return whole = quotient, digit;
  }
};

}  // namespace ft::gpu::values
