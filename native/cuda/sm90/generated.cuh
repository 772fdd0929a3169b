// The Hopper kernels that lib/attention/mods/source.ts can ask for.
#pragma once

#include "cuda/sm90/backward_fused.cuh"
#include "cuda/sm90/backward_queries.cuh"
#include "cuda/sm90/backward_split.cuh"
#include "cuda/sm90/forward.cuh"
#include "cuda/sm90/mod_variant.cuh"
#include "cuda/sm90/shapes.h"

namespace ft::sm90 {

template <class Mods>
struct Generated {
  using T = typename Mods::Element;
  using Its = Shapes<Mods::kDim, true>;
  using Variant = ModVariant<Mods>;

  template <class Kernel>
  struct Entry {
    using Params = typename Kernel::Params;
    static constexpr int kThreads = kBlockThreads<Kernel>;

    static FT_DEVICE void run(const Params& params) {
      if (threadIdx.x == 0) prefetch_map(params.q), prefetch_map(params.k), prefetch_map(params.v);
      gpu::await_last_kernel();
      run_roles<Kernel>(params);
    }
  };

  using Forward = Entry<sm90::Forward<T, typename Its::Forward, Variant>>;
  using Backward = Entry<OverKeysKernel<T, typename Its::OverKeys, Variant, true>>;
  using OverKeys = Entry<OverKeysKernel<T, typename Its::OverKeys, Variant, false>>;
  using OverQueries = Entry<BackwardOverQueries<T, typename Its::OverQueries, Variant>>;
};

}  // namespace ft::sm90
