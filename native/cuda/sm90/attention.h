// Attention on Hopper: float16 and bfloat16, head dims that are multiples of 8. There must be at
// least one query and one key, and each tensor must be tileable (see tensor_map.h).
#pragma once

#include "common/attention.h"
#include "gpu/context.h"

namespace ft::sm90 {

void forward(const gpu::Context& context, const AttentionForward& problem);
void backward(const gpu::Context& context, const AttentionBackward& problem);

}  // namespace ft::sm90
