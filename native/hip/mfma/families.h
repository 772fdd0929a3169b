// The portable kernels for each dtype. Each has a file of its own, so that they compile in
// parallel.
#pragma once

#include "common/attention.h"
#include "gpu/context.h"

namespace ft::mma {

// `Problem` is an AttentionForward or an AttentionBackward.
template <class Problem>
void float32(const gpu::Context& context, const Problem& problem);
template <class Problem>
void float16(const gpu::Context& context, const Problem& problem);
template <class Problem>
void bfloat16(const gpu::Context& context, const Problem& problem);
// Generated kernels, of any of those.
template <class Problem>
void modded(const gpu::Context& context, const Problem& problem);

}  // namespace ft::mma
