#include "hip/intrinsics.cuh"

// ROCm 5's atomicInc names an intrinsic that later compilers lack. This one hides it.
#if HIP_VERSION_MAJOR < 6
namespace ft::portable::decoding {
FT_DEVICE uint32_t atomicInc(uint32_t* count, uint32_t highest) {
  return __builtin_amdgcn_atomic_inc32(count, highest, __ATOMIC_RELAXED, "agent");
}
}  // namespace ft::portable::decoding
#endif

#include "gpu/attention/decode/launch.cuh"
#include "gpu/attention/decode/mod_variant.cuh"
#include "gpu/attention/paths.h"
#include "hip/mfma/decoding.cuh"

namespace ft::portable {

void decode(const gpu::Context& context, const AttentionForward& problem) {
  using namespace decoding;
  if (context.batch_invariant) gpu::refuse_batch_invariance();
  if (problem.mods) return launch<Cdna, ModVariant<gpu::AnyMods>>(context, problem);
  launch<Cdna>(context, problem);
}

}  // namespace ft::portable
