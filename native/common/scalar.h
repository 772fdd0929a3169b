// The pointwise functions, once for all backends. Each computes in float, and those marked exact
// also in int32. There none traps, and `fault_of` says when a result is not the true one.
#pragma once

#include "common/dtype.h"
#include "common/elementary.h"
#include "common/fault.h"
#include "common/philox.h"

namespace ft {

// X(name, inputs, exact). lib/ops asks for these by name.
#define FT_SCALAR_FUNCTIONS(X)  \
  X(copy, 1, true)              \
  X(neg, 1, true)               \
  X(abs, 1, true)               \
  X(sign, 1, true)              \
  X(exp, 1, false)              \
  X(log, 1, false)              \
  X(sqrt, 1, false)             \
  X(rsqrt, 1, false)            \
  X(tanh, 1, false)             \
  X(sigmoid, 1, false)          \
  X(sin, 1, false)              \
  X(cos, 1, false)              \
  X(erf, 1, false)              \
  X(log1p, 1, false)            \
  X(expm1, 1, false)            \
  X(log2, 1, false)             \
  X(exp2, 1, false)             \
  X(floor, 1, false)            \
  X(ceil, 1, false)             \
  X(round, 1, false)            \
  X(trunc, 1, false)            \
  X(gelu, 1, false)             \
  X(geluTanh, 1, false)         \
  X(silu, 1, false)             \
  X(geluBackward, 2, false)     \
  X(geluTanhBackward, 2, false) \
  X(siluBackward, 2, false)     \
  X(add, 2, true)               \
  X(sub, 2, true)               \
  X(mul, 2, true)               \
  X(div, 2, false)              \
  X(pow, 2, true)               \
  X(atan2, 2, false)            \
  X(floorDiv, 2, true)          \
  X(truncDiv, 2, true)          \
  X(remainder, 2, true)         \
  X(minimum, 2, true)           \
  X(maximum, 2, true)           \
  X(eq, 2, true)                \
  X(ne, 2, true)                \
  X(lt, 2, true)                \
  X(le, 2, true)                \
  X(gt, 2, true)                \
  X(ge, 2, true)                \
  X(logicalAnd, 2, true)        \
  X(logicalOr, 2, true)         \
  X(bitwiseAnd, 2, true)        \
  X(bitwiseOr, 2, true)         \
  X(bitwiseXor, 2, true)        \
  X(bitwiseLeftShift, 2, true)  \
  X(bitwiseRightShift, 2, true) \
  X(fromEnd, 2, true)           \
  X(drawn, 2, true)             \
  X(markOutside, 3, false)      \
  X(unmarked, 1, true)          \
  X(randomBits, 3, true)        \
  X(where, 3, true)             \
  X(clamp, 3, true)

namespace scalar {

FT_INLINE int32_t bits_of(int32_t x) { return x; }
FT_INLINE int32_t bits_of(float x) { return truncate_to_int(x); }

// clang-format off
template <class T> FT_INLINE T copy(T x) { return x; }
template <class T> FT_INLINE T sign(T x) { return T(x > 0) - T(x < 0); }
template <class T> FT_INLINE T minimum(T x, T y) { return ((x < y) | (x != x)) ? x : y; }
template <class T> FT_INLINE T maximum(T x, T y) { return ((x > y) | (x != x)) ? x : y; }
template <class T> FT_INLINE T eq(T x, T y) { return x == y; }
template <class T> FT_INLINE T ne(T x, T y) { return x != y; }
template <class T> FT_INLINE T lt(T x, T y) { return x < y; }
template <class T> FT_INLINE T le(T x, T y) { return x <= y; }
template <class T> FT_INLINE T gt(T x, T y) { return x > y; }
template <class T> FT_INLINE T ge(T x, T y) { return x >= y; }
template <class T> FT_INLINE T logicalAnd(T x, T y) { return (x != 0) & (y != 0); }
template <class T> FT_INLINE T logicalOr(T x, T y) { return (x != 0) | (y != 0); }
template <class T> FT_INLINE T bitwiseAnd(T x, T y) { return T(bits_of(x) & bits_of(y)); }
template <class T> FT_INLINE T bitwiseOr(T x, T y) { return T(bits_of(x) | bits_of(y)); }
template <class T> FT_INLINE T bitwiseXor(T x, T y) { return T(bits_of(x) ^ bits_of(y)); }
template <class T> FT_INLINE T drawn(T choice, T /* is_valid */) { return choice; }
template <class T> FT_INLINE T where(T condition, T x, T y) { return condition != 0 ? x : y; }
template <class T> FT_INLINE T clamp(T x, T low, T high) { return minimum(maximum(x, low), high); }
// clang-format on

// A shift by less than 0 or more than 31 moves every bit out.
template <class T>
FT_INLINE T bitwiseLeftShift(T x, T y) {
  return T(uint32_t(bits_of(y)) < 32 ? int32_t(uint32_t(bits_of(x)) << bits_of(y)) : 0);
}

template <class T>
FT_INLINE T bitwiseRightShift(T x, T y) {
  return T(bits_of(x) >> lesser(uint32_t(bits_of(y)), 31u));
}

// The two halves of a checked cast to an integer. No float within int32's range is INT32_MAX, so
// that marks the others, and `fault_of` reports it.
FT_INLINE float markOutside(float x, float least, float end) {
  return ((truncf(x) >= least) & (x < end)) ? x : 0x1p31f;
}

template <class T>
FT_INLINE T unmarked(T x) {
  return x;
}

// 24 random bits, which depend on these three numbers alone.
template <class T>
FT_INLINE T randomBits(T seed, T offset, T index) {
  const RandomState state{{uint32_t(bits_of(seed)), 0}, {uint32_t(bits_of(offset)), 0}};
  return T(philox(state, uint32_t(bits_of(index))).word[0] >> 8);
}

// An index that counts from the end if it is negative. One that is out of range stays as it is.
template <class T>
FT_INLINE T fromEnd(T index, T size) {
  return index < 0 && size > 0 && index + size >= 0 ? index + size : index;
}

FT_INLINE int32_t add(int32_t x, int32_t y) { return int32_t(uint32_t(x) + uint32_t(y)); }
FT_INLINE int32_t sub(int32_t x, int32_t y) { return int32_t(uint32_t(x) - uint32_t(y)); }
FT_INLINE int32_t mul(int32_t x, int32_t y) { return int32_t(uint32_t(x) * uint32_t(y)); }
FT_INLINE int32_t neg(int32_t x) { return sub(0, x); }
FT_INLINE int32_t abs(int32_t x) { return x < 0 ? neg(x) : x; }

FT_INLINE int32_t floorDiv(int32_t x, int32_t y) {
  if (y == 0 || y == -1) return mul(x, y);  // The two divisors that can trap.
  return x / y - (x % y != 0 && (x < 0) != (y < 0));
}

FT_INLINE int32_t truncDiv(int32_t x, int32_t y) { return y == 0 || y == -1 ? mul(x, y) : x / y; }
FT_INLINE int32_t remainder(int32_t x, int32_t y) { return y ? sub(x, mul(floorDiv(x, y), y)) : 0; }

FT_INLINE int32_t pow(int32_t base, int32_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  int32_t result = 1;
  for (uint32_t bits = uint32_t(exponent); bits; bits >>= 1, base = mul(base, base)) {
    if (bits & 1) result = mul(result, base);
  }
  return result;
}

FT_INLINE bool add_overflows(int32_t x, int32_t y) {
  return ((x ^ add(x, y)) & (y ^ add(x, y))) < 0;
}

// A product that has wrapped is off by 2^32 or more, which even floats show. They vectorise well.
FT_INLINE bool mul_overflows(int32_t x, int32_t y) {
  return fabsf(float(x) * float(y) - float(mul(x, y))) > 0x1p31f;
}

FT_INLINE bool fits_int32(int64_t x) { return x == int32_t(x); }

FT_INLINE bool pow_overflows(int32_t base, int32_t exponent) {
  if (base >= -1 && base <= 1) return false;
  int64_t power = 1;
  for (int32_t i = 0; i < exponent && fits_int32(power); ++i) power *= base;
  return !fits_int32(power);
}

FT_INLINE float add(float x, float y) { return x + y; }
FT_INLINE float sub(float x, float y) { return x - y; }
FT_INLINE float mul(float x, float y) { return x * y; }
FT_INLINE float div(float x, float y) { return x / y; }
FT_INLINE float truncDiv(float x, float y) { return truncf(x / y); }
FT_INLINE float neg(float x) { return -x; }
FT_INLINE float abs(float x) { return fabsf(x); }
FT_INLINE float exp(float x) { return elementary::exp(x); }
FT_INLINE float log(float x) { return logf(x); }
FT_INLINE float sqrt(float x) { return sqrtf(x); }
FT_INLINE float rsqrt(float x) { return 1.f / sqrtf(x); }
FT_INLINE float tanh(float x) { return elementary::tanh(x); }
FT_INLINE float sigmoid(float x) { return elementary::sigmoid(x); }
FT_INLINE float sin(float x) { return sinf(x); }
FT_INLINE float cos(float x) { return cosf(x); }
FT_INLINE float erf(float x) { return elementary::erf(x); }
FT_INLINE float log1p(float x) { return log1pf(x); }
FT_INLINE float expm1(float x) { return expm1f(x); }
FT_INLINE float log2(float x) { return log2f(x); }
FT_INLINE float exp2(float x) { return exp2f(x); }
FT_INLINE float floor(float x) { return floorf(x); }
FT_INLINE float ceil(float x) { return ceilf(x); }
FT_INLINE float round(float x) { return rintf(x); }
FT_INLINE float trunc(float x) { return truncf(x); }
FT_INLINE float atan2(float y, float x) { return atan2f(y, x); }
FT_INLINE float pow(float x, float y) { return y == 2.f ? x * x : powf(x, y); }

FT_INLINE float remainder(float x, float y) {
  const float rest = fmodf(x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

// floor(x / y) would be wrong where the quotient rounds up to a whole number, as 1 / 0.1f does.
FT_INLINE float floorDiv(float x, float y) {
  if (y == 0) return x / y;
  const float rest = fmodf(x, y);
  return rintf((x - rest) / y) - (rest != 0 && (rest < 0) != (y < 0));
}

FT_INLINE float silu(float x) { return x * sigmoid(x); }

FT_INLINE float siluBackward(float grad, float x) {
  const float gate = sigmoid(x);
  return grad * gate * (1.f + x * (1.f - gate));
}

FT_INLINE float normal_cdf(float x) {
  return 0.5f + 0.5f * elementary::erf(x * 0.7071067811865476f);
}
FT_INLINE float normal_pdf(float x) { return 0.3989422804014327f * exp(-0.5f * x * x); }
FT_INLINE float gelu(float x) { return x * normal_cdf(x); }
FT_INLINE float geluBackward(float grad, float x) {
  return grad * (normal_cdf(x) + x * normal_pdf(x));
}

// (1 + tanh u) / 2 is sigmoid(2u), and here 2u = x (kGeluLinear + kGeluCubic x^2).
inline constexpr float kGeluLinear = 1.5957691216057308f, kGeluCubic = 0.044715f * kGeluLinear;
FT_INLINE float gelu_gate(float x) {
  return elementary::quick_sigmoid(x * (kGeluLinear + kGeluCubic * x * x));
}
FT_INLINE float geluTanh(float x) { return x * gelu_gate(x); }

FT_INLINE float geluTanhBackward(float grad, float x) {
  const float gate = gelu_gate(x);
  return grad * gate * (1.f + x * (1.f - gate) * (kGeluLinear + 3.f * kGeluCubic * x * x));
}

}  // namespace scalar

enum class ScalarFunction : int32_t {
#define FT_ENUMERATE(name, inputs, exact) name,
  FT_SCALAR_FUNCTIONS(FT_ENUMERATE)
#undef FT_ENUMERATE
};

#define FT_COUNT(name, inputs, exact) +1
template <>
struct Choices<ScalarFunction> {
  static constexpr int kCount = FT_SCALAR_FUNCTIONS(FT_COUNT);
};
#undef FT_COUNT

// What is wrong with a function's int32 result for these first two operands. lib/core/faults.ts
// lists the functions that have an entry.
template <ScalarFunction kFunction>
FT_INLINE Fault::Kind fault_of(int32_t x, int32_t y = 0) {
  using F = ScalarFunction;
  const auto when = [](bool holds, Fault::Kind kind) { return holds ? kind : Fault::None; };
  switch (kFunction) {
    case F::neg:
    case F::abs:
      return when(x == INT32_MIN, Fault::Overflow);
    case F::add:
      return when(scalar::add_overflows(x, y), Fault::Overflow);
    case F::sub:
      return when(((x ^ y) & (x ^ scalar::sub(x, y))) < 0, Fault::Overflow);
    case F::mul:
      return when(scalar::mul_overflows(x, y), Fault::Overflow);
    case F::pow:
      return when(scalar::pow_overflows(x, y), Fault::Overflow);
    case F::floorDiv:
    case F::truncDiv:
      return y == 0 ? Fault::ZeroDivisor : when((x == INT32_MIN) & (y == -1), Fault::Overflow);
    case F::remainder:
      return when(y == 0, Fault::ZeroDivisor);
    case F::logicalAnd:
    case F::logicalOr:
      return when(uint32_t(x | y) > 1, Fault::NotFlag);
    case F::drawn:
      return when(y == 0, Fault::BadDraw);
    case F::unmarked:
      return when(x == INT32_MAX, Fault::BadCast);
    default:
      return Fault::None;
  }
}

// A function as a type: `Functor<f>::apply(a, b, c)` ignores the operands past its `kInputs`.
template <ScalarFunction>
struct Functor;

#define FT_OPERANDS_1 a
#define FT_OPERANDS_2 a, b
#define FT_OPERANDS_3 a, b, c
#define FT_DEFINE_FUNCTOR(name, inputs, exact)                                  \
  template <>                                                                   \
  struct Functor<ScalarFunction::name> {                                        \
    static constexpr ScalarFunction kFunction = ScalarFunction::name;           \
    static constexpr int kInputs = inputs;                                      \
    static constexpr bool kExact = exact;                                       \
    template <class T>                                                          \
    static FT_INLINE T apply(T a, [[maybe_unused]] T b, [[maybe_unused]] T c) { \
      return scalar::name(FT_OPERANDS_##inputs);                                \
    }                                                                           \
  };
FT_SCALAR_FUNCTIONS(FT_DEFINE_FUNCTOR)
#undef FT_DEFINE_FUNCTOR

// Calls `visit(Functor<function>{})`.
template <class Visitor>
inline void with_functor(ScalarFunction function, Visitor&& visit) {
  switch (function) {
#define FT_VISIT(name, inputs, exact) \
  case ScalarFunction::name:          \
    return visit(Functor<ScalarFunction::name>{});
    FT_SCALAR_FUNCTIONS(FT_VISIT)
#undef FT_VISIT
  }
}

}  // namespace ft
