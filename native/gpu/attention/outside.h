#pragma once

#include "common/attention.h"
#include "gpu/context.h"

namespace ft::gpu {

// For a ragged problem: reports bad offsets and lengths, and fills the rows outside every sequence.
void fill_outside(const Context& context, const AttentionForward& problem);
void fill_outside(const Context& context, const AttentionBackward& problem);

}  // namespace ft::gpu
