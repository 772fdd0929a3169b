#include "binding/reader.h"

#include <algorithm>

#include "common/error.h"

namespace ft {

int64_t whole(double value, int64_t low, int64_t high, const char* expectation) {
  require(value >= double(low) && value <= double(high) && value == double(int64_t(value)),
          expectation);
  return int64_t(value);
}

int64_t TensorView::count() const {
  int64_t product = 1;
  for (int dim = 0; dim < rank; ++dim) product *= sizes[dim];
  return product;
}

bool TensorView::is_dense() const {
  if (count() == 0) return true;
  int64_t expected = 1;
  for (int dim = rank - 1; dim >= 0; expected *= sizes[dim--]) {
    if (sizes[dim] != 1 && strides[dim] != expected) return false;
  }
  return true;
}

bool TensorView::has_shape(std::initializer_list<int64_t> shape) const {
  return std::equal(shape.begin(), shape.end(), sizes, sizes + rank);
}

double Reader::read(double*) {
  require(left_ > 0, "a whole launch");
  --left_;
  return *next_++;
}

int64_t Reader::integer(int64_t low, int64_t high, const char* expectation) {
  return whole(read<double>(), low, high, expectation);
}

Reader Reader::part() {
  const size_t count = integer(0, int64_t(left_) - 1, "a whole launch");
  next_ += count, left_ -= count;
  return {next_ - count, count, bindings_};
}

TensorView Reader::read(TensorView*) {
  TensorView view{};
  const int64_t buffer = integer(0, int64_t(bindings_.size()) - 1, "a bound buffer");
  view.dtype = read<DType>();
  has_read_float8_ |= view.dtype == DType::Float8;
  const int64_t offset = integer(0, kMaxCount, "an offset");
  view.rank = int32_t(integer(0, kMaxRank, "a rank of at most 8"));

  // In double, which is exact wherever the tensor turns out to fit and cannot overflow elsewhere.
  double volume = 1, last = double(offset);
  for (int dim = 0; dim < view.rank; ++dim) {
    view.sizes[dim] = integer(0, kMaxCount, "a size");
    volume *= double(std::max<int64_t>(view.sizes[dim], 1));
  }
  require(volume <= double(kMaxCount), "at most 2^53 elements");
  const bool is_empty = view.count() == 0;
  for (int dim = 0; dim < view.rank; ++dim) {
    const int64_t stride = integer(0, kMaxCount, "a stride");
    // An unused stride may be anything, and must not overflow a kernel's arithmetic.
    view.strides[dim] = view.sizes[dim] > 1 && !is_empty ? stride : 1;
    last += double(view.sizes[dim] - 1) * double(view.strides[dim]);
  }

  const Binding& binding = bindings_[buffer];
  const int element = size_of(view.dtype);
  require(reinterpret_cast<uintptr_t>(binding.data) % element == 0, "an aligned buffer");
  view.data = binding.data;
  require(bool(view), "a tensor that has memory");
  if (is_empty) return view;
  require((last + 1) * element <= double(binding.bytes), "a tensor within its storage");
  view.data = binding.data + offset * element;
  return view;
}

}  // namespace ft
