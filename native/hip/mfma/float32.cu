#include "hip/mfma/choose.cuh"

namespace ft::mma {

template <class Problem>
void float32(const gpu::Context& context, const Problem& problem) {
  launch_built_in<float>(context, problem);
}

template void float32(const gpu::Context&, const AttentionForward&);
template void float32(const gpu::Context&, const AttentionBackward&);

}  // namespace ft::mma
