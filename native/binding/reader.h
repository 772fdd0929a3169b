// Reads the arguments of a launch, as lib/backend/kernels/encode.ts writes them in a Float64Array:
//
//   launch:    kernel, the count of words that follow, each field in the order of its declaration
//   tensor:    buffer, dtype, offset, rank, sizes..., strides...
//   operand:   1 and a tensor, or 0 and a number
//   optional:  1 and the value, or 0
//   list:      the count, and each value
//
// `buffer` indexes the bindings of the call, and offsets and strides count elements.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "common/device.h"

namespace ft {

// `value`, which must be a whole number from `low` to `high`.
int64_t whole(double value, int64_t low, int64_t high, const char* expectation);

inline constexpr int64_t kMaxCount = int64_t(1) << 53;

// A strided tensor that is known to lie within its buffer.
struct TensorView : Array {
  int32_t rank;
  int64_t sizes[kMaxRank], strides[kMaxRank];

  explicit operator bool() const { return data != nullptr; }
  int64_t count() const;
  bool is_dense() const;
  bool has_shape(std::initializer_list<int64_t> shape) const;
};

// All zeros where it was left out.
struct OptionalTensor : TensorView {};

struct Operand {
  TensorView tensor;
  double number;  // Where the tensor is null.
};

class Reader {
 public:
  Reader(const double* words, size_t count, const std::vector<Binding>& bindings)
      : next_(words), left_(count), bindings_(bindings) {}

  size_t left() const { return left_; }
  bool has_read_float8() const { return has_read_float8_; }
  int64_t integer(int64_t low, int64_t high, const char* expectation);

  // Skips a count and that many words, and gives a reader of those.
  Reader part();

  // A field of any declared type, which is checked to be of that type.
  template <class T>
  T read() {
    return read(static_cast<T*>(nullptr));
  }

  // An object that lasts as long as the launch, for what its parameters only point to.
  template <class T, class... Values>
  T& make(Values... values) {
    return *static_cast<T*>(made_.emplace_back(std::make_shared<T>(values...)).get());
  }

 private:
  // The pointer only chooses the overload.
  double read(double*);
  bool read(bool*) { return integer(0, 1, "a flag"); }
  int32_t read(int32_t*) { return int32_t(integer(INT32_MIN, INT32_MAX, "an int32")); }
  int64_t read(int64_t*) { return integer(0, kMaxCount, "a size"); }
  TensorView read(TensorView*);
  OptionalTensor read(OptionalTensor*) {
    return {read<bool>() ? read<TensorView>() : TensorView{}};
  }
  Operand read(Operand*) {
    return read<bool>() ? Operand{read<TensorView>(), 0} : Operand{{}, read<double>()};
  }

  template <class T>
  std::optional<T> read(std::optional<T>*) {
    return read<bool>() ? std::optional(read<T>()) : std::nullopt;
  }

  template <class T>
  std::vector<T> read(std::vector<T>*) {
    const size_t count = integer(0, left_, "the length of a list");
    std::vector<T> items;
    items.reserve(count);
    while (items.size() < count) items.push_back(read<T>());
    return items;
  }

  template <class T>
  T read(T*) {
    if constexpr (std::is_enum_v<T>) {
      return T(integer(0, Choices<T>::kCount - 1, "one of an enum's values"));
    } else {
      return T{*this};  // A record's members read themselves, in order.
    }
  }

  const double* next_;
  size_t left_;
  const std::vector<Binding>& bindings_;
  bool has_read_float8_ = false;
  std::vector<std::shared_ptr<void>> made_;
};

}  // namespace ft
