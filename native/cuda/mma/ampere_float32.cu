#include "cuda/mma/choose.cuh"

namespace ft::mma {

void ampere_float32(const gpu::Context& context, const AttentionForward& problem) {
  launch<Ampere<float>, FloatForward>(context, problem);
}

void ampere_float32(const gpu::Context& context, const AttentionBackward& problem) {
  problem.path == AttentionPath::PortableSm86
      ? launch<Ampere<float>, Sm86FloatBackward>(context, problem)
      : launch<Ampere<float>, Sm80FloatBackward>(context, problem);
}

}  // namespace ft::mma
