#include "cuda/decode/chips.h"

namespace ft::portable {

void decode(const gpu::Context& context, const AttentionForward& problem) {
  if (context.batch_invariant) {
    if (context.capability < 80) gpu::refuse_batch_invariance();
    return decoding::launch_ampere_invariant(context, problem);
  }
  if (problem.has_float8_cache) return decoding::launch_ampere_float8(context, problem);
  if (problem.mods) return decoding::launch_modded(context, problem);
  if (problem.path == AttentionPath::PortableSm75) return decoding::launch_turing(context, problem);
  decoding::launch_ampere(context, problem);
}

}  // namespace ft::portable
