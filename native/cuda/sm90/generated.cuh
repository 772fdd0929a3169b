// The Hopper kernels that lib/attention/mods/source.ts can ask for.
#pragma once

#include "cuda/sm90/backward_fused.cuh"
#include "cuda/sm90/backward_queries.cuh"
#include "cuda/sm90/backward_split.cuh"
#include "cuda/sm90/forward.cuh"
#include "cuda/sm90/mod_variant.cuh"
#include "cuda/sm90/shapes.h"

namespace ft::sm90 {

// The special function unit's own forms. They are good to more than 16-bit inputs are, and they
// call no subroutine, which would make ptxas serialise the wgmmas.
namespace rough {

using namespace scalar;

FT_DEVICE float div(float x, float y) { return __fdividef(x, y); }
FT_DEVICE float exp(float x) { return exp2_approx(x * kLog2E); }
FT_DEVICE float log(float x) { return __logf(x); }
FT_DEVICE float rsqrt(float x) { return rsqrtf(x); }
FT_DEVICE float sqrt(float x) { return sqrt_approx(x); }
FT_DEVICE float tanh(float x) { return tanh_approx(x); }
FT_DEVICE float sigmoid(float x) { return div(1.f, 1.f + exp(-x)); }

}  // namespace rough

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
