#include "cuda/mma/choose.cuh"

namespace ft::mma {

void ampere_float32(const gpu::Context& context, const AttentionForward& problem) {
  launch_ampere<float>(context, problem);
}

void ampere_float32(const gpu::Context& context, const AttentionBackward& problem) {
  launch_ampere<float>(context, problem);
}

}  // namespace ft::mma
