// The GPU's launcher for each kernel of common/kernels.h.
#pragma once

#include "common/kernels.h"
#include "gpu/context.h"

namespace ft::gpu {

#define FT_DECLARE_LAUNCHER(type) void run(const Context& context, const type& kernel);
FT_KERNELS(FT_DECLARE_LAUNCHER)
#undef FT_DECLARE_LAUNCHER

// For launchers that must first repack or fill a tensor: to = from, or `value` where it has no
// data.
template <int kRank>
void copy(const Context& context, const int64_t (&sizes)[kRank], const Strided<kRank>& to,
          const Strided<kRank>& from, double value = 0) {
  Pointwise kernel{ScalarFunction::copy, false, kRank, {}, {to, {}}, {{from, {}}}, {value}};
  for (int dim = 0; dim < kRank; ++dim) {
    kernel.sizes[dim] = sizes[dim];
    kernel.out.strides[dim] = to.strides[dim];
    kernel.inputs[0].strides[dim] = from.strides[dim];
  }
  run(context, kernel);
}

}  // namespace ft::gpu
