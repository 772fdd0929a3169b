// Attention on Hopper, in float16, bfloat16 and float8, under the terms of gpu/attention/paths.h.
// No pages.
#pragma once

#include "common/attention.h"
#include "gpu/context.h"

namespace ft::sm90 {

// Each is a source file of its own, so that they compile side by side.
void plain_forward(const gpu::Context& context, const AttentionForward& problem);
void plain_backward(const gpu::Context& context, const AttentionBackward& problem);
void float8_forward(const gpu::Context& context, const AttentionForward& problem);
void dropout_forward(const gpu::Context& context, const AttentionForward& problem);
void dropout_backward(const gpu::Context& context, const AttentionBackward& problem);
void general_forward(const gpu::Context& context, const AttentionForward& problem);
void general_backward(const gpu::Context& context, const AttentionBackward& problem);
void modded_forward(const gpu::Context& context, const AttentionForward& problem);
void modded_backward(const gpu::Context& context, const AttentionBackward& problem);

inline void forward(const gpu::Context& context, const AttentionForward& problem) {
  if (problem.mods) return modded_forward(context, problem);
  if (problem.dtype == DType::Float8) return float8_forward(context, problem);
  if (!problem.is_plain_but_for_dropout()) return general_forward(context, problem);
  (problem.dropout.state ? dropout_forward : plain_forward)(context, problem);
}

inline void backward(const gpu::Context& context, const AttentionBackward& problem) {
  if (problem.mods) return modded_backward(context, problem);
  if (!problem.is_plain_but_for_dropout()) return general_backward(context, problem);
  (problem.dropout.state ? dropout_backward : plain_backward)(context, problem);
}

}  // namespace ft::sm90
