// The primitives of the kernels that lib/ir/emit-rows.ts writes.
//
// A fused kernel walks [rows, columns]. The threads of one threadIdx.y share a row, and each holds
// kWide of its elements from the first load to the last store. All sizes are parameters.
#pragma once

#include "common/philox.h"
#include "gpu/apply.cuh"
#include "gpu/report.cuh"
#include "gpu/squares.cuh"

namespace ft::gpu::fused {

// As in lib/ir/emit-rows.ts.
inline constexpr int kMaxThreads = 512;

// The rows are three dims: as many as it takes, then `middle`, then `inner`.
struct Space {
  int64_t rows, middle, inner, columns;
};

template <class T>
struct Operand {
  T* data;
  int64_t strides[4];
};

template <class T>
using Lanes = Pack<T, kWide>;

template <class Function, class... T>
FT_DEVICE auto each(Function function, const Lanes<T>&... operands) {
  Lanes<decltype(function(operands[0]...))> result;
#pragma unroll
  for (int i = 0; i < kWide; ++i) result[i] = function(operands[i]...);
  return result;
}

template <class T>
FT_DEVICE Lanes<T> spread(T value) {
  return Lanes<T>::of(value);
}

// Registers hold floats or int32s.
template <class T>
FT_DEVICE auto widened(const Lanes<T>& stored) {
  if constexpr (kIsInteger<T>)
    return each([](T value) { return int32_t(value); }, stored);
  else
    return each([](T value) { return float(value); }, stored);
}

template <class Stored, class T>
FT_DEVICE Lanes<Stored> narrowed(const Lanes<T>& values) {
  return each([](T value) { return convert<Stored>(value); }, values);
}

// What storing `values` and loading them again would give.
template <class Stored, class T>
FT_DEVICE auto rounded(const Lanes<T>& values) {
  return widened(narrowed<Stored>(values));
}

template <ScalarFunction kFunction, class T, class... From>
FT_DEVICE Lanes<T> apply(const Lanes<From>&... operands) {
  return each([](From... values) { return apply_one<kFunction, T>(T(values)...); }, operands...);
}

FT_DEVICE Lanes<float> multiply_add(const Lanes<float>& a, const Lanes<float>& b,
                                    const Lanes<float>& c) {
  return each([](float x, float y, float z) { return fmaf(x, y, z); }, a, b, c);
}

// Each starts from what leaves any value as it is.
struct Sum {
  static constexpr float kStart = 0.f;
  static FT_DEVICE float of(float a, float b) { return a + b; }
};
struct Max {
  static constexpr float kStart = -kInfinity;
  static FT_DEVICE float of(float a, float b) { return scalar::maximum(a, b); }
};
struct Min {
  static constexpr float kStart = kInfinity;
  static FT_DEVICE float of(float a, float b) { return scalar::minimum(a, b); }
};

// One thread's place in the walk. Where `kDense`, its elements are neighbours, aligned in every
// operand, and all within the row or none. Otherwise they lie a team apart, and move one by one.
template <bool kDense>
class Walk {
 public:
  FT_DEVICE explicit Walk(const Space& space)
      : space_(space),
        first_(int64_t(blockIdx.x) * blockDim.x * kWide + threadIdx.x * (kDense ? kWide : 1)),
        next_(blockIdx.y * blockDim.y) {
    admit_next_kernel();
    await_last_kernel();
  }

  // A whole block makes the same number of steps, so that it can meet at barriers.
  FT_DEVICE bool next_row() {
    if (next_ >= space_.rows) return false;
    row_ = next_ + threadIdx.y;
    next_ += gridDim.y * blockDim.y;
    place_[0] = row_, place_[1] = place_[2] = 0;
    if (space_.inner > 1) {
      const uint32_t middle = space_.middle, inner = space_.inner, outer = row_ / inner;
      place_[0] = outer / middle, place_[1] = outer % middle, place_[2] = row_ % inner;
    }
    return true;
  }

  template <class T>
  FT_DEVICE auto load(const Operand<T>& operand) const {
    const T* const row = start(operand);
    Lanes<T> stored{};
    if constexpr (kDense) {
      if (holds(0)) stored = *reinterpret_cast<const Lanes<T>*>(row + first_);
    } else {
      each_held([&](int i) { stored[i] = row[column(i) * operand.strides[3]]; });
    }
    return widened(stored);
  }

  // Of an operand that is the same all along a row.
  template <class T>
  FT_DEVICE auto load_row(const Operand<T>& operand) const {
    return widened(spread(row_ < space_.rows ? *start(operand) : T{}));
  }

  template <class T, class From>
  FT_DEVICE void store(const Operand<T>& operand, const Lanes<From>& values) const {
    T* const row = start(operand);
    const Lanes<T> stored = narrowed<T>(values);
    if constexpr (kDense) {
      if (holds(0)) *reinterpret_cast<Lanes<T>*>(row + first_) = stored;
    } else {
      each_held([&](int i) { row[column(i) * operand.strides[3]] = stored[i]; });
    }
  }

  template <class T, class From>
  FT_DEVICE void store_row(const Operand<T>& operand, const Lanes<From>& values) const {
    if (first_ == 0 && row_ < space_.rows) *start(operand) = convert<T>(values[0]);
  }

  // As the Dropout kernel, whose elements are in this same order.
  FT_DEVICE Lanes<float> drop(const Lanes<float>& values, const RandomState* state,
                              uint32_t threshold, float scale) const {
    Lanes<float> result;
    RandomWords words;
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      const uint64_t index = row_ * space_.columns + column(i);
      if (!kDense || i % 4 == 0) words = philox(*state, index / 4);
      const uint32_t word = words.word[kDense ? i % 4 : index % 4];
      result[i] = word >= threshold ? __fmul_rn(values[i], scale) : 0.f;
    }
    return result;
  }

  // Every lane gets the result. The row must fit one team.
  template <class Combine>
  FT_DEVICE Lanes<float> along_row(const Lanes<float>& values) {
    float result = Combine::kStart;
    each_held([&](int i) { result = Combine::of(result, values[i]); });
    return spread(across<Combine>(result, blockDim.x));
  }

  // 1 / sqrt(the mean of the row's squares + epsilon), likewise.
  FT_DEVICE Lanes<float> inverse_root_mean_square(const Lanes<float>& values, float epsilon) {
    const float sum =
        Squares::over([&](auto visit) { each_held([&](int i) { visit(values[i]); }); });
    return spread(
        Squares::inverse_root_mean(across<Squares>(sum, blockDim.x), space_.columns, epsilon));
  }

  // Reports what is wrong with the int32 function's results for these operands.
  template <ScalarFunction kFunction, class... T>
  FT_DEVICE void check(Fault* record, const Lanes<T>&... operands) const {
    int32_t fault = Fault::None;
    each_held([&](int i) { fault = greater<int32_t>(fault, fault_of<kFunction>(operands[i]...)); });
    report(record, Fault::Kind(fault));
  }

  FT_DEVICE void accumulate(Lanes<float>& sums, const Lanes<float>& values) const {
    each_held([&](int i) { sums[i] += values[i]; });
  }

  // The block's share of each column's sum, as a row of the dense [gridDim.y, columns].
  FT_DEVICE void finish_columns(float* partial, Lanes<float> sums) const {
    __shared__ Lanes<float> of_thread[kMaxThreads];
    __syncthreads();
    of_thread[thread()] = sums;
    __syncthreads();
    if (threadIdx.y > 0) return;
    for (int team = 1; team < blockDim.y; ++team)
      sums = apply<ScalarFunction::add, float>(sums, of_thread[team * blockDim.x + threadIdx.x]);
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      if (column(i) < space_.columns) partial[blockIdx.y * space_.columns + column(i)] = sums[i];
    }
  }

  // The block's share of the sum of everything, in the dense [gridDim.y, gridDim.x].
  FT_DEVICE void finish_total(float* partial, const Lanes<float>& sums) {
    float total = 0.f;
    for (const float sum : sums.values) total += sum;
    total = across<Sum>(total, blockDim.x * blockDim.y);
    if (thread() == 0) partial[int64_t(blockIdx.y) * gridDim.x + blockIdx.x] = total;
  }

 private:
  static FT_DEVICE int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
  FT_DEVICE int64_t column(int lane) const { return first_ + lane * (kDense ? 1 : blockDim.x); }

  FT_DEVICE bool holds(int lane) const {
    return row_ < space_.rows && column(kDense ? 0 : lane) < space_.columns;
  }

  template <class Visitor>
  FT_DEVICE void each_held(Visitor visit) const {
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      if (holds(i)) visit(i);
    }
  }

  template <class T>
  FT_DEVICE T* start(const Operand<T>& operand) const {
    return operand.data + place_[0] * operand.strides[0] + place_[1] * operand.strides[1] +
           place_[2] * operand.strides[2];
  }

  // Over each `team` neighbouring threads: a power of two within a warp, or whole warps. Calls take
  // the two halves of the exchange in turn, so one barrier is enough for each.
  template <class Combine>
  FT_DEVICE float across(float value, int team) {
#pragma unroll
    for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
      const float other = shuffle_xor(value, lanes);
      if (lanes < team) value = Combine::of(value, other);
    }
    if (team <= kWarpSize) return value;
    float* const of_warp = exchange(turn_ ^= 1);
    if (thread() % kWarpSize == 0) of_warp[thread() / kWarpSize] = value;
    __syncthreads();
    const int first = team == blockDim.x ? threadIdx.y * team / kWarpSize : 0;
    value = of_warp[first];
#pragma unroll 1
    for (int warp = 1; warp < team / kWarpSize; ++warp)
      value = Combine::of(value, of_warp[first + warp]);
    return value;
  }

  static FT_DEVICE float* exchange(int half) {
    __shared__ float halves[2][kMaxThreads / kWarpSize];
    return halves[half];
  }

  const Space space_;
  const int64_t first_;
  uint32_t next_, row_ = 0, place_[3] = {};  // There are fewer than 2^31 rows.
  int turn_ = 0;
};

}  // namespace ft::gpu::fused
