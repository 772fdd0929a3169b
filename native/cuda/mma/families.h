// The portable kernels, by the chips and the dtype that they serve. Each has a file of its own, so
// that they compile in parallel.
#pragma once

#include "common/attention.h"
#include "gpu/context.h"

namespace ft::mma {

// Whether a 16-bit problem is at most so many tiles long in the kernels that have a warp to a
// block.
inline bool fits_one_warp(const AttentionProblem& p, int tiles) {
  return greater(p.queries, p.keys) <= 16 * tiles && greater(p.head_dim, p.value_dim) <= 128;
}

#define FT_DECLARE_FAMILY(name)                                            \
  void name(const gpu::Context& context, const AttentionForward& problem); \
  void name(const gpu::Context& context, const AttentionBackward& problem);
FT_DECLARE_FAMILY(ampere_float32)
FT_DECLARE_FAMILY(ampere_float16)
FT_DECLARE_FAMILY(ampere_bfloat16)
FT_DECLARE_FAMILY(turing_float32)
FT_DECLARE_FAMILY(turing_float16)
FT_DECLARE_FAMILY(turing_bfloat16)
FT_DECLARE_FAMILY(modded)  // Generated kernels, of any of those.
#undef FT_DECLARE_FAMILY

}  // namespace ft::mma
