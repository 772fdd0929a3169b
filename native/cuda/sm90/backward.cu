#include "cuda/sm90/attention.h"
#include "cuda/sm90/launch.cuh"

namespace ft::sm90 {

// One pass takes five products a tile and adds dQ with atomics; two passes take seven and no
// atomics. At head dim 256 a block holds only 64 keys, and the atomics would cost more than the two
// products.
void backward(const gpu::Context& context, const AttentionBackward& problem) {
  with_types(problem, [&](auto element, auto shapes) {
    using T = decltype(element);
    using OverKeys = typename decltype(shapes)::OverKeys;
    const BandVariant variant(problem);
    if constexpr (OverKeys::kDim <= 128) {
      if (!problem.deterministic)
        return launch_over_keys<T, OverKeys, true>(context, problem, variant);
    }
    launch_over_keys<T, OverKeys, false>(context, problem, variant);
    launch_over_queries<T, typename decltype(shapes)::OverQueries>(context, problem, variant);
  });
}

}  // namespace ft::sm90
