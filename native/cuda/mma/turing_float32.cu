#include "cuda/mma/choose.cuh"

namespace ft::mma {

void turing_float32(const gpu::Context& context, const AttentionForward& problem) {
  launch_family<float, AttentionPath::PortableSm75>(context, problem);
}

void turing_float32(const gpu::Context& context, const AttentionBackward& problem) {
  launch_family<float, AttentionPath::PortableSm75>(context, problem);
}

}  // namespace ft::mma
