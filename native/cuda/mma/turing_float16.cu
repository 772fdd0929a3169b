#include "cuda/mma/choose.cuh"

namespace ft::mma {

void turing_float16(const gpu::Context& context, const AttentionForward& problem) {
  launch<Turing<gpu::Float16>, TuringForward>(context, problem);
}

void turing_float16(const gpu::Context& context, const AttentionBackward& problem) {
  launch<Turing<gpu::Float16>, TuringBackward>(context, problem);
}

}  // namespace ft::mma
