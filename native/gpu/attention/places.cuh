// For the kernels that only move attention's tensors, whose rows are as paths.h promises.
#pragma once

#include "gpu/elements.cuh"

namespace ft::gpu {

// A thread's kWide dims of a tensor that is [batch, positions, heads, dims].
struct Place {
  int64_t entry;
  int32_t position, head, dim;

  FT_DEVICE Place(int32_t positions, int32_t heads, int32_t dims) {
    const int64_t line = thread_index() / (dims / kWide), row = line / heads;
    dim = int32_t(thread_index() % (dims / kWide)) * kWide;
    head = int32_t(line % heads);
    position = int32_t(row % positions);
    entry = row / positions;
  }

  FT_DEVICE int64_t in(const HeadTensor& tensor) const {
    return tensor.offset(entry, position, head) + dim;
  }
};

inline Grid thread_for_each_place(int64_t batch, int32_t positions, int32_t heads, int32_t dims) {
  return thread_for_each(batch * positions * heads * (dims / kWide));
}

inline HeadTensor take_tensor(const Context& context, DType dtype, int64_t batch, int64_t positions,
                              int64_t heads, int64_t dims) {
  const int64_t row = heads * dims, entry = positions * row;
  return {context.scratch.take<char>(batch * entry * size_of(dtype)), entry, row, dims, 1};
}

template <class Visitor>
void with_floating(DType dtype, Visitor visit) {
  if (dtype == DType::Float32) return visit(float{});
  dtype == DType::Float16 ? visit(Float16{}) : visit(BFloat16{});
}

}  // namespace ft::gpu
