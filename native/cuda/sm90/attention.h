// Attention on Hopper, in float16 and bfloat16, under the terms of gpu/attention/paths.h. No pages.
#pragma once

#include "common/attention.h"
#include "gpu/context.h"

namespace ft::sm90 {

// Each is a source file of its own, so that they compile side by side.
void plain_forward(const gpu::Context& context, const AttentionForward& problem);
void plain_backward(const gpu::Context& context, const AttentionBackward& problem);
void general_forward(const gpu::Context& context, const AttentionForward& problem);
void general_backward(const gpu::Context& context, const AttentionBackward& problem);
void modded_forward(const gpu::Context& context, const AttentionForward& problem);
void modded_backward(const gpu::Context& context, const AttentionBackward& problem);

inline void forward(const gpu::Context& context, const AttentionForward& problem) {
  if (problem.mods) return modded_forward(context, problem);
  (problem.is_plain() ? plain_forward : general_forward)(context, problem);
}

inline void backward(const gpu::Context& context, const AttentionBackward& problem) {
  if (problem.mods) return modded_backward(context, problem);
  (problem.is_plain() ? plain_backward : general_backward)(context, problem);
}

}  // namespace ft::sm90
