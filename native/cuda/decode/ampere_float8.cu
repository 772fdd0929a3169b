#include "cuda/decode/chips.h"
#include "cuda/decode/traits.cuh"
#include "gpu/attention/decode/launch.cuh"

namespace ft::portable::decoding {

void launch_ampere_float8(const gpu::Context& context, const AttentionForward& problem) {
  launch<Ampere, Float8CacheVariant>(context, problem);
}

}  // namespace ft::portable::decoding
