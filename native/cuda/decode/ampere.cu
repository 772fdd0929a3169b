#include "cuda/decode/chips.h"
#include "cuda/mma/traits.cuh"
#include "gpu/attention/decode/launch.cuh"

namespace ft::portable::decoding {

// For sm_80 and all later chips. Blocks that fit sm_86 keep enough bytes in flight for any of them,
// and those with more shared memory hold more blocks.
struct Ampere {
  template <class T>
  using Mma = mma::Ampere<T>;
  static constexpr int kSharedBytes = 99 * 1024, kMaxSlots = 4;
};

void launch_ampere(const gpu::Context& context, const AttentionForward& problem) {
  launch<Ampere>(context, problem);
}

}  // namespace ft::portable::decoding
