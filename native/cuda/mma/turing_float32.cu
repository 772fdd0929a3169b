#include "cuda/mma/choose.cuh"

namespace ft::mma {

void turing_float32(const gpu::Context& context, const AttentionForward& problem) {
  launch<Turing<float>, TuringFloatForward>(context, problem);
}

void turing_float32(const gpu::Context& context, const AttentionBackward& problem) {
  launch<Turing<float>, TuringFloatBackward>(context, problem);
}

}  // namespace ft::mma
