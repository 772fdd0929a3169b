// The host's side of merging splits.
#pragma once

#include "gpu/attention/decode/combine.cuh"
#include "gpu/context.h"

namespace ft::portable::decoding {

// With one split there are none.
template <class Mma>
Partials<Mma> take_partials(const gpu::Context& context, const AttentionProblem& p, int32_t entries,
                            int32_t splits) {
  if (splits == 1) return {1, nullptr, nullptr};
  const int64_t parts = p.row_index(entries, 0, 0) * splits;
  return {splits, context.scratch.take<Mass<Mma>>(parts),
          context.scratch.take<float>(parts * p.value_dim)};
}

template <class Mma>
void launch_combine(const gpu::Context& context, const AttentionForward& p,
                    const Partials<Mma>& partials) {
  gpu::launch_early(context, combine_splits<Mma>, {count_panels(p), kCombineWarps * gpu::kWarpSize},
                    p, partials);
}

}  // namespace ft::portable::decoding
