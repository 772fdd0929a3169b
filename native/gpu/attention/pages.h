// Only the decoding kernels read pages, and they are slow with many queries. Those problems, and
// the ones with options that they lack, have their keys and values copied out of the pages, once,
// for the other kernels.
#pragma once

#include "common/attention.h"
#include "gpu/context.h"

namespace ft::gpu {

bool is_worth_gathering(const AttentionProblem& problem);

// Leaves a problem with no pages, whose `k` and `v` are in scratch memory, with room for all
// that each row of the table spans. It reports bad pages.
void gather_pages(const Context& context, AttentionProblem& problem);

}  // namespace ft::gpu
