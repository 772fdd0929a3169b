// The decoding kernels that lib/attention/mods/source.ts can ask for.
#pragma once

#include "gpu/attention/decode/kernel.cuh"
#include "gpu/attention/decode/mod_variant.cuh"

#ifdef __HIP_PLATFORM_AMD__
#include "hip/mfma/decoding.cuh"
#else
#include "cuda/decode/traits.cuh"
#endif

namespace ft::portable::decoding {

template <class Mods, class Chip, WarpsShare kShare>
struct Generated {
  using Its = Shape<Chip, typename Mods::Element, Mods::kDim, kShare, ModVariant<Mods>>;
  using Params = GeneratedParams<Its>;
  static constexpr int kThreads = Its::kThreads;

  static FT_DEVICE void run(const Params& params) { attend<Its>(params.problem, params.plan); }
};

}  // namespace ft::portable::decoding
