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
  constexpr int kThreads = kCombineWarps * gpu::kWarpSize;
  if (partials.splits > 2 * kInFlight)
    return gpu::launch_early(context, combine_splits<Mma>, {count_panels(p), kThreads}, p,
                             partials);
  const int64_t threads = p.row_index(p.batch, 0, 0) * (p.value_dim / kPartDims);
  gpu::launch_early(context, combine_few_splits<Mma>, {ceil_div(threads, kThreads), kThreads}, p,
                    partials);
}

}  // namespace ft::portable::decoding
