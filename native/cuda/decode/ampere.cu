#include "cuda/decode/chips.h"
#include "cuda/decode/traits.cuh"
#include "gpu/attention/decode/launch.cuh"

namespace ft::portable::decoding {

void launch_ampere(const gpu::Context& context, const AttentionForward& problem) {
  launch<Ampere>(context, problem);
}

}  // namespace ft::portable::decoding
