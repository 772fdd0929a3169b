// The loads, stores and reductions of the kernels that lib/ir/emit-rows.ts writes.
//
// A fused kernel walks [rows, columns]. The threads of one threadIdx.y share a row, and each holds
// kLanes of its elements from the first load to the last store. A row that is reduced along, and is
// longer than a block holds, is passed over several times. All sizes are parameters.
#pragma once

#include "common/philox.h"
#include "gpu/squares.cuh"
#include "gpu/values.cuh"

namespace ft::gpu::fused {

using namespace values;

// The source defines FT_LANES, as a multiple of kWide. The other is as in lib/ir/emit-rows.ts.
inline constexpr int kLanes = FT_LANES, kMaxThreads = 4096 / kLanes;

// The rows are up to three dims: as many as it takes, then if there are three `middle`, then
// `inner`.
struct Space {
  int64_t rows, columns;
  Divisor middle, inner;
};

template <class T>
struct Operand {
  T* data;
  int64_t strides[4];
};

// Where a sum down the columns goes. With one block down each batch it is whole, and goes to `out`.
template <class T>
struct ColumnSums {
  float* partial;
  T* out;
  int32_t is_whole;
  float scale;
};

struct TotalSums {
  float* partial;
};

template <class T>
using Lanes = Pack<T, kLanes>;

// What a thread moves at once. As words, it stays packed in its registers.
template <class T>
using Run = Pack<uint32_t, kWide * sizeof(T) / 4>;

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

// The sum of exp(x - peak), for the highest x so far. As in gpu/exponentials.cuh, it takes the
// quick exponential.
struct Exponentials {
  float peak = -kInfinity, sum = 0.f;

  FT_DEVICE float sum_below(float highest) const { return sum * weight(peak, highest); }

  static FT_DEVICE float weight(float value, float peak) {
    return elementary::quick_exp(value - (peak == -kInfinity ? 0.f : peak));
  }
};

// One thread's place in the walk. Where `kDense`, its elements are runs of kWide neighbours, each
// aligned in every operand, and all within the row or none. Otherwise they lie a team apart, and
// move one by one.
//
// The grid is [across, down]. Where `kBatched`, the rows are equal batches, of which a block takes
// only one, and the grid is [batches, down, across].
template <bool kDense, bool kBatched, int kRowDims>
class Walk {
 public:
  FT_DEVICE explicit Walk(const Space& space) : space_(space), end_(uint32_t(space.rows)) {
    move_to(kBatched ? blockIdx.z : blockIdx.x);
    next_ = blockIdx.y * blockDim.y;
    if constexpr (kBatched) {
      const uint32_t length = end_ / gridDim.x;
      next_ += blockIdx.x * length;
      end_ = (blockIdx.x + 1) * length;
    }
    admit_next_kernel();
    await_last_kernel();
  }

  // A whole block makes the same number of steps, so that it can meet at barriers.
  FT_DEVICE bool next_row() {
    if (next_ >= end_) return false;
    row_ = next_ + threadIdx.y;
    next_ += gridDim.y * blockDim.y;
    place_[0] = row_;
    if constexpr (kRowDims > 1) place_[2] = space_.inner.take_digit(place_[0]);
    if constexpr (kRowDims > 2) place_[1] = space_.middle.take_digit(place_[0]);
    return true;
  }

  // For a long row: calls `visit` at each of the thread's places in it.
  template <class Visitor>
  FT_DEVICE void each_part(Visitor visit) {
#pragma unroll 2
    for (move_to(0); first_ < space_.columns; first_ += blockDim.x * kLanes) visit();
    move_to(0);
  }

  // Likewise, but only where the block holds that column.
  template <class Visitor>
  FT_DEVICE void part_with(int32_t column, Visitor visit) {
    move_to(uint32_t(column) / (blockDim.x * kLanes));
    visit();
    move_to(0);
  }

  FT_DEVICE Lanes<int32_t> columns() const {
    Lanes<int32_t> result;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) result[i] = int32_t(column(i));
    return result;
  }

  template <class T>
  FT_DEVICE auto load(const Operand<T>& operand) const {
    return load_columns(start(operand), operand.strides[3], true);
  }

  // Row `index` of a table that has `count` of them, or else zeros.
  template <class T>
  FT_DEVICE auto gather(const Operand<T>& table, int32_t index, int32_t count) const {
    return load_columns(table.data + index * table.strides[0], 1,
                        uint32_t(index) < uint32_t(count));
  }

  // Of an operand that is the same all along a row.
  template <class T>
  FT_DEVICE auto load_row(const Operand<T>& operand) const {
    return widened(row_ < end_ ? *start(operand) : T{});
  }

  template <class T, class Value>
  FT_DEVICE void store(const Operand<T>& operand, const Value& values) const {
    if (row_ < end_) store_columns(start(operand), operand.strides[3], values);
  }

  template <class T, class Value>
  FT_DEVICE void store_row(const Operand<T>& operand, const Value& value) const {
    if (first_ == 0 && row_ < end_) *start(operand) = convert<T>(lane(value, 0));
  }

  // As the Dropout kernel, whose elements are in this same order.
  template <class Value>
  FT_DEVICE Lanes<float> drop(const Value& values, const RandomState* state, uint32_t threshold,
                              float scale) const {
    Lanes<float> result;
    RandomWords words;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const uint64_t index = row_ * space_.columns + column(i);
      if (!kDense || i % 4 == 0) words = philox(*state, index / 4);
      const uint32_t word = words.word[kDense ? i % 4 : index % 4];
      result[i] = word >= threshold ? __fmul_rn(lane(values, i), scale) : 0.f;
    }
    return result;
  }

  // A reduction along a row absorbs the thread's values into a state. Then every thread gets the
  // result.
  template <class Combine, class Value>
  FT_DEVICE void absorb(float& state, const Value& values) const {
    each_held([&](int i) { state = Combine::of(state, lane(values, i)); });
  }

  template <class Combine>
  FT_DEVICE float along_row(float state) {
    return across<Combine>(state, blockDim.x);
  }

  template <class Value>
  FT_DEVICE void absorb_column(float& state, const Value& values, int32_t wanted) const {
    each_held([&](int i) { state = int32_t(column(i)) == wanted ? lane(values, i) : state; });
  }

  template <class Value>
  FT_DEVICE void absorb_squares(float& state, const Value& values) const {
    const auto walk = [&](auto visit) { each_held([&](int i) { visit(lane(values, i)); }); };
    state = Squares::of(state, Squares::over(walk));
  }

  // 1 / sqrt(the mean of the row's squares + epsilon)
  FT_DEVICE float inverse_root_mean_square(float state, float epsilon) {
    return Squares::inverse_root_mean(along_row<Squares>(state), space_.columns, epsilon);
  }

  template <class Value>
  FT_DEVICE void absorb_exponentials(Exponentials& state, const Value& values) const {
    float peak = state.peak;
    each_held([&](int i) { peak = fmaxf(peak, lane(values, i)); });
    state = {peak, state.sum_below(peak)};
    each_held([&](int i) { state.sum += Exponentials::weight(lane(values, i), peak); });
  }

  // As those of gpu/values.cuh, for the elements that the thread holds.
  FT_DEVICE int32_t checked_index(int32_t index, int32_t limit, Fault* record) const {
    return row_ < end_ ? gpu::values::checked_index(index, limit, record) : index;
  }

  template <ScalarFunction kFunction, class Result, class... Values>
  FT_DEVICE Result checked(const Result& result, Fault* record, const Values&... operands) const {
    int32_t fault = Fault::None;
    each_held(
        [&](int i) { fault = greater<int32_t>(fault, fault_of<kFunction>(lane(operands, i)...)); });
    report(record, Fault::Kind(fault));
    return result;
  }

  template <class Value>
  FT_DEVICE void accumulate(Lanes<float>& sums, const Value& values) const {
    each_held([&](int i) { sums[i] += lane(values, i); });
  }

  // The block's share of each column's sum, as a row of the dense [batches, gridDim.y, columns].
  template <class T>
  FT_DEVICE void finish(const ColumnSums<T>& to, Lanes<float> sums) const {
    __shared__ Lanes<float> of_thread[kMaxThreads];
    __syncthreads();
    of_thread[thread()] = sums;
    __syncthreads();
    if (threadIdx.y > 0) return;
#pragma unroll 1
    for (int team = 1; team < blockDim.y; ++team)
      sums = apply<ScalarFunction::add, float>(sums, of_thread[team * blockDim.x + threadIdx.x]);
    const int64_t row = int64_t(kBatched ? blockIdx.x : 0) * gridDim.y + blockIdx.y;
    if (!to.is_whole) return store_columns(to.partial + row * space_.columns, 1, sums);
    store_columns(to.out + row * space_.columns, 1,
                  apply<ScalarFunction::mul, float>(sums, to.scale));
  }

  // The block's share of the sum of everything, in the dense [gridDim.z, gridDim.y, gridDim.x].
  FT_DEVICE void finish(const TotalSums& to, const Lanes<float>& sums) {
    float total = 0.f;
    for (const float sum : sums.values) total += sum;
    total = across<Sum>(total, blockDim.x * blockDim.y);
    if (thread() == 0)
      to.partial[(int64_t(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x] = total;
  }

 private:
  static FT_DEVICE int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

  FT_DEVICE int64_t column(int lane) const {
    return first_ + (kDense ? lane / kWide * kWide * blockDim.x + lane % kWide : lane * blockDim.x);
  }

  FT_DEVICE void move_to(uint32_t part) {
    first_ = int64_t(part) * blockDim.x * kLanes + threadIdx.x * (kDense ? kWide : 1);
  }

  template <class T>
  FT_DEVICE auto load_columns(const T* row, int64_t stride, bool exists) const {
    if constexpr (kDense) {
      Pack<Run<T>, kLanes / kWide> runs{};
      each_run([&](int i) {
        if (exists && holds(i)) runs[i / kWide] = *reinterpret_cast<const Run<T>*>(row + column(i));
      });
      return widened(bit_cast<Lanes<T>>(runs));
    } else {
      Lanes<T> stored{};
      each_held([&](int i) {
        if (exists) stored[i] = row[column(i) * stride];
      });
      return widened(stored);
    }
  }

  template <class T, class Value>
  FT_DEVICE void store_columns(T* row, int64_t stride, const Value& values) const {
    const Lanes<T> stored = narrowed<T, kLanes>(values);
    if constexpr (kDense) {
      const auto runs = bit_cast<Pack<Run<T>, kLanes / kWide>>(stored);
      each_run([&](int i) {
        if (is_in_row(i)) store_words(row + column(i), runs[i / kWide]);
      });
    } else {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        if (is_in_row(i)) row[column(i) * stride] = stored[i];
      }
    }
  }

  FT_DEVICE bool is_in_row(int lane) const {
    return column(kDense ? lane / kWide * kWide : lane) < space_.columns;
  }

  FT_DEVICE bool holds(int lane) const { return row_ < end_ && is_in_row(lane); }

  // Calls `visit` with each run's first lane.
  template <class Visitor>
  static FT_DEVICE void each_run(Visitor visit) {
#pragma unroll
    for (int i = 0; i < kLanes; i += kWide) visit(i);
  }

  template <class Visitor>
  FT_DEVICE void each_held(Visitor visit) const {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (holds(i)) visit(i);
    }
  }

  template <class T>
  FT_DEVICE T* start(const Operand<T>& operand) const {
    if constexpr (kRowDims == 0) return operand.data;
    return operand.data + place_[0] * operand.strides[0] + place_[1] * operand.strides[1] +
           place_[2] * operand.strides[2];
  }

  // Over each `team` neighbouring threads: a power of two within a warp, or whole warps. Calls take
  // the two halves of the exchange in turn, so one barrier is enough for each.
  template <class Combine>
  FT_DEVICE float across(float value, int team) {
#pragma unroll
    for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
      if (lanes < team) value = Combine::of(value, shuffle_xor(value, lanes));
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
  int64_t first_;
  uint32_t end_, next_, row_ = 0, place_[3] = {};  // There are fewer than 2^31 rows.
  int turn_ = 0;
};

}  // namespace ft::gpu::fused
