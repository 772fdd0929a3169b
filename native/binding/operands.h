// The checks that turn a launch's tensors into a kernel's pointers.
#pragma once

#include <cmath>

#include "binding/launch.h"
#include "common/error.h"

namespace ft {

inline constexpr DType kFloat = DType::Float32, kInt = DType::Int32;

inline int32_t bounded(int64_t value, int32_t low, int32_t high) {
  require(low <= value && value <= high, "a size or number within its limits");
  return int32_t(value);
}

inline int32_t int32_of(double value) {
  return int32_t(whole(value, INT32_MIN, INT32_MAX, "a number that is an int32"));
}

// A field that is optional only for other kinds of its record.
template <class T>
const T& needed(const std::optional<T>& field) {
  require(field.has_value(), "a field that is not optional here");
  return *field;
}

// Its count of operands. With `exact` it must have a form in int32.
inline int inputs_of(ScalarFunction function, bool exact) {
  int inputs = 0;
  with_functor(function, [&](auto functor) {
    inputs = functor.kInputs;
    require(functor.kExact || !exact, "a function that has an integer form");
  });
  return inputs;
}

// Of any shape; a tensor that was left out stays null.
inline Array dense(const TensorView& view, int64_t count) {
  require(!view || (view.is_dense() && view.count() == count),
          "a dense tensor of the matching size");
  return view;
}

inline Array floating(const TensorView& view, int64_t count) {
  require(is_floating(view.dtype), "a floating tensor");
  return dense(view, count);
}

inline Array typed(const TensorView& view, DType dtype, int64_t count) {
  require(!view || view.dtype == dtype, "a tensor of the matching dtype");
  return dense(view, count);
}

inline float* floats(const TensorView& view, int64_t count) {
  return static_cast<float*>(typed(view, kFloat, count).data);
}
inline int32_t* ints(const TensorView& view, int64_t count) {
  return static_cast<int32_t*>(typed(view, kInt, count).data);
}
inline RandomState* random_state(const TensorView& view) {
  return reinterpret_cast<RandomState*>(ints(view, 4));
}
inline Flat flat(const TensorView& view) { return {floating(view, view.count()), view.count()}; }

// Dropout's probability, as a threshold for 32 random bits and the scale of what is kept.
inline void decode_probability(double p, uint32_t& threshold, float& scale) {
  require(p >= 0 && p <= 1, "a probability");
  // No threshold drops every draw, so at 1 the one in 2^32 that is kept counts for nothing.
  threshold = p < 1 ? uint32_t(std::ldexp(p, 32)) : UINT32_MAX;
  scale = p < 1 ? float(1 / (1 - p)) : 0.f;
}

}  // namespace ft
