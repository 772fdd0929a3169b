// The portable kernels that lib/attention/mods/source.ts can ask for.
#pragma once

#include "gpu/attention/portable/backward.cuh"
#include "gpu/attention/portable/forward.cuh"
#include "gpu/attention/portable/mod_variant.cuh"

#ifdef __HIP_PLATFORM_AMD__
#include "hip/mfma/family.cuh"
#else
#include "cuda/mma/family.cuh"
#endif

namespace ft::mma {

template <class Mods, AttentionPath kPath>
struct Generated {
  using Its = Family<typename Mods::Element, kPath>;
  using Mma = typename Its::Mma;

  template <template <class, class, class> class Pass, class Shapes>
  struct Entry {
    using Shape = Conditional<
        Mods::kDim == 64, typename Shapes::Dim64,
        Conditional<Mods::kDim == 128, typename Shapes::Dim128, typename Shapes::Dim256>>;
    using Kernel = Pass<Mma, Shape, portable::ModVariant<Mma, Mods>>;
    using Params = typename Kernel::Params;
    static constexpr int kThreads = Kernel::kThreads;

    static FT_DEVICE void run(const Params& params) {
      extern __shared__ uint4 memory[];
      Kernel::run(params, *reinterpret_cast<typename Kernel::Shared*>(memory));
    }
  };

  using Forward = Entry<portable::Forward, typename Its::Forward>;
  using Backward = Entry<portable::Backward, typename Its::Backward>;
};

}  // namespace ft::mma
