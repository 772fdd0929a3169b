// Copies of attention's tensors, in the form that paths.h promises the kernels.
#pragma once

#include <vector>

#include "gpu/kernels.h"

namespace ft::gpu {

// One of a problem's tensors, with its sizes as [batch, position, head, dim].
struct Operand {
  HeadTensor& tensor;
  DType dtype;
  int64_t sizes[4];
};

inline Operand like_q(const AttentionProblem& p, HeadTensor& tensor, int dims) {
  return {tensor, p.dtype, {p.batch, p.queries, p.heads, dims}};
}

inline Operand out_of(AttentionProblem& p) {
  return {p.out, p.out_dtype(), {p.batch, p.queries, p.heads, p.value_dim}};
}

inline Operand like_k(const AttentionProblem& p, HeadTensor& tensor, int dims) {
  return {tensor,
          p.key_dtype(),
          {p.pages.table ? p.pages.count : p.batch, p.pages.table ? p.pages.size : p.keys,
           p.kv_heads, dims}};
}

// Swaps each tensor that is misaligned, expanded, strided along its dim or of an odd width for a
// padded copy in scratch memory.
class Repacker {
 public:
  Repacker(const Context& context, int dim_step) : context_(context), dim_step_(dim_step) {}

  void input(const Operand& operand, bool always = false) {
    if (is_ready(operand) && !always) return;
    const Strided<4> given = strided(operand);
    const int64_t elements = repack(operand);
    if (operand.sizes[3] % dim_step_)
      copy<1>(context_, {elements}, {{operand.tensor.data, operand.dtype}, {1}}, {});
    copy(context_, operand.sizes, strided(operand), given);
  }

  void output(const Operand& operand) {
    if (is_ready(operand)) return;
    returns_.push_back({operand, strided(operand)});
    repack(operand);
  }

  void clear(const Operand& operand) const { copy(context_, operand.sizes, strided(operand), {}); }

  void finish() const {
    for (const auto& [operand, given] : returns_)
      copy(context_, operand.sizes, given, strided(operand));
  }

 private:
  static Strided<4> strided(const Operand& operand) {
    const HeadTensor& t = operand.tensor;
    return {{t.data, operand.dtype},
            {t.batch_stride, t.position_stride, t.head_stride, t.dim_stride}};
  }

  bool is_ready(const Operand& operand) const {
    const Strided<4> x = strided(operand);
    for (int dim = 0; dim < 3; ++dim) {
      if (operand.sizes[dim] > 1 &&
          (x.strides[dim] == 0 || x.strides[dim] * size_of(operand.dtype) % 16))
        return false;
    }
    return operand.sizes[3] % dim_step_ == 0 && x.strides[3] == 1 &&
           reinterpret_cast<uintptr_t>(x.data) % 16 == 0;
  }

  // Returns the copy's count of elements.
  int64_t repack(const Operand& operand) const {
    const int64_t head = round_up(operand.sizes[3], dim_step_), row = head * operand.sizes[2],
                  entry = row * operand.sizes[1];
    operand.tensor = {
        context_.scratch.take<char>(entry * operand.sizes[0] * size_of(operand.dtype)), entry, row,
        head, 1};
    return entry * operand.sizes[0];
  }

  const Context& context_;
  int dim_step_;
  std::vector<std::pair<Operand, Strided<4>>> returns_;
};

}  // namespace ft::gpu
