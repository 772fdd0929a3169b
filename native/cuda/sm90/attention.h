// Attention on Hopper, in float16, bfloat16 and float8, under the terms of gpu/attention/paths.h.
#pragma once

#include "common/attention.h"
#include "gpu/context.h"

namespace ft::sm90 {

// Whether the bias variant serves a problem. The general one reads any other bias in place.
bool streams_bias(const AttentionProblem& problem);

// Whether the ragged variant has all of a problem's options.
inline bool is_only_ragged(const AttentionProblem& p) {
  return !p.mods && !p.bias.data && !p.query_segments && !p.dropout.state;
}

// It counts a cache's 16-byte chunks in 32 bits, which is 64 GiB.
inline bool reaches_pages(const AttentionProblem& p, const Pages& pages) {
  const auto reaches = [&](const HeadTensor& cache) {
    return cache.offset(pages.count - 1, pages.size - 1, 0) / 8 < UINT32_MAX;
  };
  return reaches(p.k) && reaches(p.v);
}

// Each is a source file of its own, so that they compile side by side.
void plain_forward(const gpu::Context& context, const AttentionForward& problem);
void plain_backward(const gpu::Context& context, const AttentionBackward& problem);
void float8_forward(const gpu::Context& context, const AttentionForward& problem);
void dropout_forward(const gpu::Context& context, const AttentionForward& problem);
void dropout_backward(const gpu::Context& context, const AttentionBackward& problem);
void bias_forward(const gpu::Context& context, const AttentionForward& problem);
void bias_backward(const gpu::Context& context, const AttentionBackward& problem);
void ragged_forward(const gpu::Context& context, const AttentionForward& problem);
void general_forward(const gpu::Context& context, const AttentionForward& problem);
void general_backward(const gpu::Context& context, const AttentionBackward& problem);
void wide_forward(const gpu::Context& context, const AttentionForward& problem);
void modded_forward(const gpu::Context& context, const AttentionForward& problem);
void modded_backward(const gpu::Context& context, const AttentionBackward& problem);

inline void forward(const gpu::Context& context, const AttentionForward& problem) {
  if (problem.is_wide()) return wide_forward(context, problem);
  if (problem.mods) return modded_forward(context, problem);
  if (problem.dtype == DType::Float8) return float8_forward(context, problem);
  if (streams_bias(problem)) return bias_forward(context, problem);
  if (!problem.is_plain_but_for_dropout())
    return (is_only_ragged(problem) ? ragged_forward : general_forward)(context, problem);
  (problem.dropout.state ? dropout_forward : plain_forward)(context, problem);
}

inline void backward(const gpu::Context& context, const AttentionBackward& problem) {
  if (problem.mods) return modded_backward(context, problem);
  if (streams_bias(problem)) return bias_backward(context, problem);
  if (!problem.is_plain_but_for_dropout()) return general_backward(context, problem);
  (problem.dropout.state ? dropout_backward : plain_backward)(context, problem);
}

}  // namespace ft::sm90
