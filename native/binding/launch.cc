#include "binding/launch.h"

#include <algorithm>
#include <iterator>
#include <type_traits>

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

const TensorView& Arguments::optional() {
  require(tensors_left() > 0, "more tensors");
  return tensors_[next_tensor_++];
}

const TensorView& Arguments::tensor() {
  const TensorView& view = optional();
  require(bool(view), "a tensor that is not optional");
  return view;
}

bool Arguments::has(DType dtype) const {
  return std::any_of(tensors_.begin(), tensors_.end(),
                     [&](const TensorView& view) { return view && view.dtype == dtype; });
}

double Arguments::number() {
  require(numbers_left_ > 0, "more numbers");
  --numbers_left_;
  return *numbers_++;
}

namespace {

class WordReader {
 public:
  explicit WordReader(const std::vector<double>& words)
      : next_(words.data()), left_(words.size()) {}

  size_t left() const { return left_; }

  const double* take(size_t count) {
    require(count <= left_, "a whole launch");
    left_ -= count;
    next_ += count;
    return next_ - count;
  }

  int64_t integer(int64_t low, int64_t high, const char* expectation) {
    return whole(*take(1), low, high, expectation);
  }

 private:
  const double* next_;
  size_t left_;
};

TensorView read_tensor(WordReader& words, const std::vector<Binding>& bindings) {
  TensorView view{};
  const int64_t buffer = words.integer(-1, int64_t(bindings.size()) - 1, "a bound buffer");
  if (buffer < 0) return view;
  view.dtype = DType(words.integer(0, kDTypeCount - 1, "a dtype"));
  const int64_t offset = words.integer(0, kMaxCount, "an offset");
  view.rank = int32_t(words.integer(0, kMaxRank, "a rank of at most 8"));

  // In double, which is exact wherever the tensor turns out to fit and cannot overflow elsewhere.
  double volume = 1, last = double(offset);
  for (int dim = 0; dim < view.rank; ++dim) {
    view.sizes[dim] = words.integer(0, kMaxCount, "a size");
    volume *= double(std::max<int64_t>(view.sizes[dim], 1));
  }
  require(volume <= double(kMaxCount), "at most 2^53 elements");
  const bool is_empty = view.count() == 0;
  for (int dim = 0; dim < view.rank; ++dim) {
    const int64_t stride = words.integer(0, kMaxCount, "a stride");
    // An unused stride may be anything, and must not overflow a kernel's arithmetic.
    view.strides[dim] = view.sizes[dim] > 1 && !is_empty ? stride : 1;
    last += double(view.sizes[dim] - 1) * double(view.strides[dim]);
  }

  const Binding& binding = bindings[buffer];
  const int element = size_of(view.dtype);
  require(reinterpret_cast<uintptr_t>(binding.data) % element == 0, "an aligned buffer");
  view.data = binding.data;
  if (is_empty) return view;
  require((last + 1) * element <= double(binding.bytes), "a tensor within its storage");
  view.data = binding.data + offset * element;
  return view;
}

// These say in their own checks where it may stand. The others have no code for it.
template <class Kernel>
constexpr bool kKnowsFloat8 =
    std::is_same_v<Kernel, Pointwise> || std::is_same_v<Kernel, AttentionForward> ||
    std::is_base_of_v<QuantizedWeight, Kernel>;

template <class Kernel>
void decode_and_run(Arguments& arguments, Executor& executor) {
  require(kKnowsFloat8<Kernel> || !arguments.has(DType::Float8), "tensors other than float8");
  Kernel kernel{};
  decode(arguments, kernel);
  executor.run(kernel);
}

#define FT_ENTRY(type) decode_and_run<type>,
constexpr void (*kRunners[])(Arguments&, Executor&) = {FT_ALL_KERNELS(FT_ENTRY)};
#undef FT_ENTRY

}  // namespace

void issue(const std::vector<double>& launches, Executor& executor,
           const std::vector<Binding>& bindings) {
  for (WordReader words(launches); words.left() > 0;) {
    const int64_t kernel = words.integer(0, std::size(kRunners) - 1, "a kernel's number");
    std::vector<TensorView> tensors(words.integer(0, words.left(), "a count of tensors"));
    const size_t number_count = words.integer(0, words.left(), "a count of numbers");
    for (TensorView& tensor : tensors) tensor = read_tensor(words, bindings);
    Arguments arguments(std::move(tensors), words.take(number_count), number_count);
    kRunners[kernel](arguments, executor);
  }
}

}  // namespace ft
