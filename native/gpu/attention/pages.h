// The decoding kernels read any pages, but are slow with many queries and lack some options.
// Hopper's kernel reads them too, a fifth slower than it reads whole tensors. So problems with
// those options, or with many queries for each key, have their keys and values copied out of the
// pages, once.
#pragma once

#include "common/attention.h"
#include "gpu/context.h"

namespace ft::gpu {

bool is_worth_gathering(const AttentionProblem& problem);

// Leaves a problem with no pages, whose `k` and `v` are in scratch memory, with room for all
// that each row of the table spans. It reports bad pages.
void gather_pages(const Context& context, AttentionProblem& problem);

}  // namespace ft::gpu
