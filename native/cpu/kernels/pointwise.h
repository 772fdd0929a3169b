// Pointwise functions work on small two-dimensional blocks. Dense operands are used where they lie
// and the others are staged, so each function needs just one loop, over dense arrays.
#pragma once

#include "cpu/kernels/team.h"
#include "cpu/simd/staging.h"

namespace ft::cpu::FT_ISA {

template <class T>
using PointwiseLoop = Fault::Kind (*)(T* out, const T* a, const T* b, const T* c, int64_t count);

template <class Function, class T>
Fault::Kind apply_to_line(T* out, const T* a, const T* b, const T* c, int64_t count) {
  int32_t fault = Fault::None;
  FT_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) {
    const T x = a[i], y = Function::kInputs > 1 ? b[i] : T();
    if constexpr (!kIsFloating<T>)
      fault = greater<int32_t>(fault, fault_of<Function::kFunction>(x, y));
    out[i] = Function::apply(x, y, Function::kInputs > 2 ? c[i] : T());
  }
  return Fault::Kind(fault);
}

// Null where the function has no form in T.
template <class T>
PointwiseLoop<T> loop_of(ScalarFunction function) {
  PointwiseLoop<T> loop = nullptr;
  with_functor(function, [&](auto functor) {
    using Function = decltype(functor);
    if constexpr (kIsFloating<T> || Function::kExact) loop = apply_to_line<Function, T>;
  });
  return loop;
}

template <class T>
class BlockedPointwise {
 public:
  explicit BlockedPointwise(const Pointwise& pointwise)
      : pointwise_(pointwise),
        loop_(loop_of<T>(pointwise.function)),
        column_dim_(pointwise.rank - 1) {
    with_functor(pointwise.function, [this](auto function) { inputs_ = function.kInputs; });
    const int transposed_dim = find_transposed_dim();
    row_dim_ = transposed_dim >= 0 ? transposed_dim : find_long_dim();
    columns_ = lesser(pointwise.sizes[column_dim_], transposed_dim >= 0 ? kSquareSide : kBlock);
    rows_ = lesser(height(), kBlock / columns_);
    for (int dim = 0; dim < pointwise.rank; ++dim) {
      counts_[dim] = ceil_div(pointwise.sizes[dim], extent(dim));
      blocks_ *= counts_[dim];
    }
  }

  int64_t blocks() const { return blocks_; }
  int64_t block_cycles() const { return rows_ * columns_ / 2 + 100; }

  void compute(int64_t block, FaultRecord& faults) const {
    int64_t corner[kMaxRank];
    for (int dim = column_dim_; dim > 0; block /= counts_[dim--]) {
      corner[dim] = block % counts_[dim] * extent(dim);
    }
    corner[0] = block * extent(0);
    const int64_t rows = row_dim_ < 0 ? 1 : lesser(rows_, height() - corner[row_dim_]);
    const int64_t columns = lesser(columns_, pointwise_.sizes[column_dim_] - corner[column_dim_]);

    alignas(64) T buffers[3][kBlock];
    T* operands[3] = {};
    for (int i = 0; i < inputs_; ++i) {
      if (pointwise_.inputs[i].data) {
        operands[i] =
            stage_block(block_of(pointwise_.inputs[i], corner), rows, columns, buffers[i]);
      } else {
        operands[i] = buffers[i];
        fill(operands[i], rows * columns, T(pointwise_.constants[i]));
      }
    }
    const Matrix out = block_of(pointwise_.out, corner);
    const bool in_place = out.is_dense<T>(rows, columns);
    T* const results = in_place ? static_cast<T*>(out.origin.data) : buffers[0];
    faults.report(loop_(results, operands[0], operands[1], operands[2], rows * columns));
    if (!in_place) write_block<T>(out, {results, columns}, rows, columns);
  }

 private:
  // All the buffers of a block fit in L1 together.
  static constexpr int64_t kBlock = 2048, kSquareSide = 64;

  // The dim along which an input is dense, if that is not the output's innermost; or -1.
  int find_transposed_dim() const {
    for (int i = 0; i < inputs_; ++i) {
      const Strided<kMaxRank>& input = pointwise_.inputs[i];
      if (!input.data || input.strides[column_dim_] <= 1) continue;
      for (int dim = 0; dim < column_dim_; ++dim) {
        if (input.strides[dim] == 1) return dim;
      }
    }
    return -1;
  }

  // The innermost dim that gives a block enough rows to repay its setup, or else the longest.
  int find_long_dim() const {
    const int64_t* const sizes = pointwise_.sizes;
    int longest = column_dim_ - 1;
    for (int dim = longest; dim >= 0; --dim) {
      if (sizes[dim] * sizes[column_dim_] >= kBlock / 4) return dim;
      if (sizes[dim] > sizes[longest]) longest = dim;
    }
    return longest;
  }

  int64_t height() const { return row_dim_ < 0 ? 1 : pointwise_.sizes[row_dim_]; }
  int64_t extent(int dim) const {
    return dim == column_dim_ ? columns_ : dim == row_dim_ ? rows_ : 1;
  }

  Matrix block_of(const Strided<kMaxRank>& tensor, const int64_t* corner) const {
    int64_t offset = 0;
    for (int dim = 0; dim <= column_dim_; ++dim) offset += corner[dim] * tensor.strides[dim];
    return {advance(tensor, offset), row_dim_ < 0 ? 0 : tensor.strides[row_dim_],
            tensor.strides[column_dim_]};
  }

  const Pointwise& pointwise_;
  PointwiseLoop<T> loop_;
  int inputs_ = 0;
  int column_dim_, row_dim_;  // At rank 1 the row dim is -1.
  int64_t rows_, columns_;    // Of a block.
  int64_t counts_[kMaxRank];  // Of blocks along each dim.
  int64_t blocks_ = 1;
};

template <class T>
void map_in(Context& context, const Pointwise& pointwise) {
  const BlockedPointwise<T> blocked(pointwise);
  FaultRecord faults;
  Team(context, blocked.blocks(), blocked.block_cycles()).for_each([&](int64_t block, int) {
    blocked.compute(block, faults);
  });
  faults.raise();
}

inline void run(Context& context, const Pointwise& pointwise) {
  if (pointwise.count() == 0) return;
  pointwise.exact ? map_in<int32_t>(context, pointwise) : map_in<float>(context, pointwise);
}

inline void run(Context& context, const Arange& arange) {
  constexpr int64_t kPiece = 1024;
  for_each_piece(context, arange.count, kPiece, 2, [&](int64_t begin, int64_t count) {
    const auto value = [&](int64_t i) { return arange.start + double(begin + i) * arange.step; };
    if (arange.out.dtype == DType::Int32) {  // A float would lose the low bits of a large one.
      int32_t* const out = static_cast<int32_t*>(arange.out.data) + begin;
      for (int64_t i = 0; i < count; ++i) {
        out[i] = int32_t(lesser<double>(INT32_MAX, greater<double>(INT32_MIN, value(i))));
      }
    } else {
      float values[kPiece];
      for (int64_t i = 0; i < count; ++i) values[i] = float(value(i));
      commit(arange.out, begin, count, values);
    }
  });
}

}  // namespace ft::cpu::FT_ISA
