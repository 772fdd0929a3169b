#include "cuda/decode/chips.h"
#include "cuda/mma/traits.cuh"
#include "gpu/attention/decode/launch.cuh"

namespace ft::portable::decoding {

// Its copies pass through registers and cannot run ahead, so other blocks hide their latency, and
// one slot leaves the most room for those.
struct Turing {
  template <class T>
  using Mma = mma::Turing<T>;

  struct CacheCopier : mma::DirectCopies {
    FT_DEVICE explicit CacheCopier(bool) {}  // L2 takes no hints before sm_80.
  };

  static constexpr int kSharedBytes = 64 * 1024, kMaxSlots = 1;
};

void launch_turing(const gpu::Context& context, const AttentionForward& problem) {
  launch<Turing>(context, problem);
}

}  // namespace ft::portable::decoding
