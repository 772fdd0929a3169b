// The wire format of kernel launches, as lib/backend/launch.ts writes it: a Float64Array of
//
//   launch:  kernel, tensor count, number count, tensors..., numbers...
//   tensor:  buffer, dtype, offset, rank, sizes..., strides...     (a buffer of -1 alone: left out)
//
// where `buffer` indexes the bindings of the call, and offsets and strides count elements.
#pragma once

#include <initializer_list>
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

// One launch's arguments, to be taken in order.
class Arguments {
 public:
  Arguments(std::vector<TensorView> tensors, const double* numbers, size_t number_count)
      : tensors_(std::move(tensors)), numbers_(numbers), numbers_left_(number_count) {}

  size_t tensors_left() const { return tensors_.size() - next_tensor_; }
  bool has(DType dtype) const;  // Among all its tensors, read or not.
  const TensorView& optional();
  const TensorView& tensor();
  double number();
  int64_t integer(int64_t low, int64_t high) {
    return whole(number(), low, high, "a whole number in range");
  }
  bool flag() { return integer(0, 1); }

  // Zeroed memory that lasts as long as the launch, for what its parameters only point to.
  template <class T>
  T& make() {
    return *static_cast<T*>(made_.emplace_back(std::make_shared<T>()).get());
  }

 private:
  std::vector<TensorView> tensors_;
  size_t next_tensor_ = 0;
  const double* numbers_;
  size_t numbers_left_;
  std::vector<std::shared_ptr<void>> made_;
};

// Checks each launch and gives it to the executor.
void issue(const std::vector<double>& words, Executor& executor,
           const std::vector<Binding>& bindings);

// One for each kernel, in decode.cc: fills its parameters, or throws.
#define FT_DECLARE_DECODE(type) void decode(Arguments& arguments, type& kernel);
FT_ALL_KERNELS(FT_DECLARE_DECODE)
#undef FT_DECLARE_DECODE

// All of a product but the dtype of its result.
void decode_product(Arguments& arguments, Matmul& kernel);

}  // namespace ft
