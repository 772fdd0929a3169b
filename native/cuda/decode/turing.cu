#include "cuda/decode/chips.h"
#include "cuda/decode/traits.cuh"
#include "gpu/attention/decode/launch.cuh"

namespace ft::portable::decoding {

void launch_turing(const gpu::Context& context, const AttentionForward& problem) {
  launch<Turing>(context, problem);
}

}  // namespace ft::portable::decoding
