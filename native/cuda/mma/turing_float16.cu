#include "cuda/mma/choose.cuh"

namespace ft::mma {

void turing_float16(const gpu::Context& context, const AttentionForward& problem) {
  launch_family<gpu::Float16, AttentionPath::PortableSm75>(context, problem);
}

void turing_float16(const gpu::Context& context, const AttentionBackward& problem) {
  launch_family<gpu::Float16, AttentionPath::PortableSm75>(context, problem);
}

}  // namespace ft::mma
