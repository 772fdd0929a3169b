#include "hip/mfma/choose.cuh"

namespace ft::mma {

template <class Problem>
void bfloat16(const gpu::Context& context, const Problem& problem) {
  launch_built_in<gpu::BFloat16>(context, problem);
}

template void bfloat16(const gpu::Context&, const AttentionForward&);
template void bfloat16(const gpu::Context&, const AttentionBackward&);

}  // namespace ft::mma
