#include "cuda/decode/chips.h"
#include "cuda/decode/traits.cuh"
#include "gpu/attention/decode/invariant.cuh"

namespace ft::portable::decoding {

void launch_ampere_invariant(const gpu::Context& context, const AttentionForward& problem) {
  launch_invariant<Ampere>(context, problem);
}

}  // namespace ft::portable::decoding
