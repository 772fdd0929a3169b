// The grouped product's kernels, by the chips that they serve.
#pragma once

#include "gpu/grouped/problem.h"

namespace ft::grouped {

// These three take 16-bit elements.
void on_hopper(const gpu::Context& context, const Problem& problem);
void on_ampere(const gpu::Context& context, const Problem& problem);
void on_turing(const gpu::Context& context, const Problem& problem);

}  // namespace ft::grouped
