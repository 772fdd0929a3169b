// The kernels over lists of tensors. All of a list's pieces form one job, so that many small
// tensors still fill the threads.
#pragma once

#include "cpu/kernels/team.h"
#include "cpu/simd/staging.h"
#include "cpu/simd/sums.h"

namespace ft::cpu::FT_ISA {

class Pieces {
 public:
  static constexpr int64_t kLength = 2048;

  template <class Tensor>
  Pieces(Context& context, const std::vector<Tensor>& tensors)
      : context_(context), tensors_(int64_t(tensors.size())), firsts_(context, tensors_ + 1) {
    int64_t* const firsts = firsts_.get();
    firsts[0] = 0;
    for (int64_t i = 0; i < tensors_; ++i) {
      firsts[i + 1] = firsts[i] + ceil_div(count_of(tensors[i]), kLength);
    }
  }

  int64_t count() const { return firsts_.get()[tensors_]; }

  // Calls `body(tensor, begin, count, piece)`, with the list that this was made from.
  template <class Tensor, class Body>
  void for_each(const std::vector<Tensor>& tensors, int64_t piece_cycles, const Body& body) const {
    Team(context_, count(), piece_cycles).for_each([&](int64_t piece, int) {
      const int64_t owner = owner_of(piece), begin = (piece - firsts_.get()[owner]) * kLength;
      body(tensors[owner], begin, lesser(kLength, count_of(tensors[owner]) - begin), piece);
    });
  }

 private:
  static int64_t count_of(const Flat& tensor) { return tensor.count; }
  static int64_t count_of(const AdamTensor& tensor) { return tensor.weight.count; }

  int64_t owner_of(int64_t piece) const {
    int64_t low = 0, high = tensors_;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (firsts_.get()[middle] <= piece ? low : high) = middle;
    }
    return low;
  }

  Context& context_;
  int64_t tensors_;
  Scratch<int64_t> firsts_;  // The number of each tensor's first piece, then the total.
};

inline void run(Context& context, const SumSquares& squares) {
  const Pieces pieces(context, squares.tensors);
  const Scratch<double> partials(context, pieces.count());
  const auto square = [&](const Flat& tensor, int64_t begin, int64_t count, int64_t piece) {
    alignas(64) float buffer[Pieces::kLength];
    const float* const x = stage(tensor, begin, count, buffer);
    partials.get()[piece] = sum_of_squares(x, count);
  };
  pieces.for_each(squares.tensors, Pieces::kLength / 2, square);
  double total = 0;
  for (int64_t piece = 0; piece < pieces.count(); ++piece) total += partials.get()[piece];
  *squares.out = float(squares.root ? sqrt(total) : total);
}

inline void run(Context& context, const ScaleAll& scaling) {
  const float factor = *scaling.factor;
  if (factor == 1.f) return;  // As it is whenever gradient clipping does not bite.
  const auto scale = [factor](const Flat& tensor, int64_t begin, int64_t count, int64_t) {
    alignas(64) float buffer[Pieces::kLength];
    float* const x = stage(tensor, begin, count, buffer);
    for (int64_t i = 0; i < count; ++i) x[i] *= factor;
    commit(tensor, begin, count, x);
  };
  Pieces(context, scaling.tensors).for_each(scaling.tensors, Pieces::kLength / 2, scale);
}

// Gives `values` if they need no rounding, and otherwise `buffer`, which may be the same memory.
inline const float* rounded_to(DType dtype, const float* values, int64_t count, float* buffer) {
  if (dtype == DType::Float32) return values;
  alignas(64) uint16_t narrowed[Pieces::kLength];
  commit({narrowed, dtype}, 0, count, values);
  return stage({narrowed, dtype}, 0, count, buffer);
}

// Replaces each element of `master` that no longer rounds to its weight.
inline void refresh_master(float* master, const float* weight, DType dtype, int64_t count) {
  alignas(64) float buffer[Pieces::kLength];
  const float* const rounded = rounded_to(dtype, master, count, buffer);
  FT_INDEPENDENT
  for (int64_t i = 0; i < count; ++i) master[i] = rounded[i] == weight[i] ? master[i] : weight[i];
}

inline void run(Context& context, const Adam& adam) {
  if (adam.skip && *adam.skip) return;
  const Pieces pieces(context, adam.tensors);
  for (const AdamTensor& tensor : adam.tensors) *tensor.step = scalar::add(*tensor.step, 1);
  const auto step = [&](const AdamTensor& tensor, int64_t begin, int64_t count, int64_t) {
    alignas(64) float weight_buffer[Pieces::kLength], grad_buffer[Pieces::kLength];
    float* weight = stage(tensor.weight, begin, count, weight_buffer);
    if (tensor.master) {
      refresh_master(tensor.master + begin, weight, tensor.weight.dtype, count);
      weight = tensor.master + begin;
    }
    const float* grad = stage(tensor.grad, begin, count, grad_buffer);
    if (const float factor = adam.grad_scale ? *adam.grad_scale : 1.f; factor != 1.f) {
      for (int64_t i = 0; i < count; ++i) grad_buffer[i] = grad[i] * factor;
      grad = rounded_to(tensor.weight.dtype, grad_buffer, count, grad_buffer);
    }
    float *const mean = tensor.mean + begin, *const square = tensor.square + begin;
    const AdamUpdate update(adam.settings, *adam.rate, *tensor.step);
    FT_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) update(weight[i], grad[i], mean[i], square[i]);
    commit(tensor.weight, begin, count, weight);
    if (tensor.copy.data) commit(tensor.copy, begin, count, weight);
  };
  pieces.for_each(adam.tensors, 2 * Pieces::kLength, step);
}

}  // namespace ft::cpu::FT_ISA
