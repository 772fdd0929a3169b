// Work along the middle dim of [outer, length, inner].
#pragma once

#include "gpu/elements.cuh"

namespace ft::gpu {

FT_DEVICE int64_t line_start(const Lines& lines, int64_t line) {
  return line / lines.inner * lines.x.strides[0] + line % lines.inner * lines.x.strides[2];
}

// Where position `at` of a line goes in a dense [outer, length, inner].
FT_DEVICE int64_t dense_index(const Lines& lines, int64_t line, int64_t at, int64_t length) {
  return (line / lines.inner * length + at) * lines.inner + line % lines.inner;
}

template <class T, bool kLeast = false>
struct Best {
  using Value = T;
  T value;
  int32_t position;  // -1 for none.

  static FT_DEVICE Best none() { return {0, -1}; }
  static FT_DEVICE Best of(T value, int64_t at) {
    return {value, int32_t(lesser<int64_t>(at, INT32_MAX))};
  }

  FT_DEVICE bool beats(Best other) const {
    if (position < 0 || other.position < 0) return position >= 0;
    const bool is_nan = value != value, other_is_nan = other.value != other.value;
    if (is_nan != other_is_nan) return is_nan;
    if (is_nan || value == other.value) return position < other.position;
    return kLeast == (value < other.value);
  }

  FT_DEVICE void absorb(Best other) {
    if (other.beats(*this)) *this = other;
  }

  FT_DEVICE void write(const Reduce& kernel, int64_t line, Fault*) const {
    kernel.kind == ReduceKind::ArgMax ? store_one(kernel.out, line, position)
                                      : store_one(kernel.out, line, value);
  }
};

// How a block's threads share lines. Neighbouring threads take whichever are neighbours in memory:
// positions of one line, or (`across`) the same position of several.
struct Teams {
  int size;
  bool across;

  FT_INLINE int per_block() const { return kThreads / size; }
  FT_DEVICE int index() const { return across ? threadIdx.x % per_block() : threadIdx.x / size; }
  FT_DEVICE int member() const { return across ? threadIdx.x / per_block() : threadIdx.x % size; }

  // Every member gets its team's result.
  template <class State>
  FT_DEVICE State combine(State state) const {
    __shared__ State states[kThreads];
    const int pitch = across ? per_block() : 1;
    __syncthreads();
    states[threadIdx.x] = state;
    for (int half = size / 2; half > 0; half /= 2) {
      __syncthreads();
      if (member() < half) states[threadIdx.x].absorb(states[threadIdx.x + half * pitch]);
    }
    __syncthreads();
    return states[threadIdx.x - member() * pitch];
  }
};

}  // namespace ft::gpu
