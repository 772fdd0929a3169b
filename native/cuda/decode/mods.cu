#include "cuda/decode/chips.h"
#include "cuda/decode/traits.cuh"
#include "gpu/attention/decode/launch.cuh"
#include "gpu/attention/decode/mod_variant.cuh"

namespace ft::portable::decoding {

void launch_modded(const gpu::Context& context, const AttentionForward& problem) {
  using Variant = ModVariant<gpu::AnyMods>;
  if (problem.path == AttentionPath::PortableSm75) return launch<Turing, Variant>(context, problem);
  launch<Ampere, Variant>(context, problem);
}

}  // namespace ft::portable::decoding
