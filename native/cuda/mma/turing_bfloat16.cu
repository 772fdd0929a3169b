#include "cuda/mma/choose.cuh"

namespace ft::mma {

void turing_bfloat16(const gpu::Context& context, const AttentionForward& problem) {
  launch_family<gpu::BFloat16, AttentionPath::PortableSm75>(context, problem);
}

void turing_bfloat16(const gpu::Context& context, const AttentionBackward& problem) {
  launch_family<gpu::BFloat16, AttentionPath::PortableSm75>(context, problem);
}

}  // namespace ft::mma
