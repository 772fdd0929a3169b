// The portable kernels, by the chips and the dtype that they serve. Each has a file of its own, so
// that they compile in parallel.
#pragma once

#include "common/attention.h"
#include "gpu/context.h"

namespace ft::mma {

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
