#include "hip/mfma/choose.cuh"

namespace ft::mma {

template <class Problem>
void float16(const gpu::Context& context, const Problem& problem) {
  launch_built_in<gpu::Float16>(context, problem);
}

template void float16(const gpu::Context&, const AttentionForward&);
template void float16(const gpu::Context&, const AttentionBackward&);

}  // namespace ft::mma
