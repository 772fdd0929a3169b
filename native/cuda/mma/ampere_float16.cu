#include "cuda/mma/choose.cuh"

namespace ft::mma {

void ampere_float16(const gpu::Context& context, const AttentionForward& problem) {
  launch_ampere_half<gpu::Float16>(context, problem);
}

void ampere_float16(const gpu::Context& context, const AttentionBackward& problem) {
  launch_ampere_half<gpu::Float16>(context, problem);
}

}  // namespace ft::mma
