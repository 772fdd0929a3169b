#include "cuda/mma/choose.cuh"

namespace ft::mma {

void turing_bfloat16(const gpu::Context& context, const AttentionForward& problem) {
  launch<Turing<gpu::BFloat16>, TuringForward>(context, problem);
}

void turing_bfloat16(const gpu::Context& context, const AttentionBackward& problem) {
  launch<Turing<gpu::BFloat16>, TuringBackward>(context, problem);
}

}  // namespace ft::mma
