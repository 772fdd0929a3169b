#include "cuda/mma/choose.cuh"

namespace ft::mma {

void ampere_bfloat16(const gpu::Context& context, const AttentionForward& problem) {
  launch_ampere_half<gpu::BFloat16>(context, problem);
}

void ampere_bfloat16(const gpu::Context& context, const AttentionBackward& problem) {
  launch_ampere_half<gpu::BFloat16>(context, problem);
}

}  // namespace ft::mma
