#include "gpu/attention/portable/mod_variant.cuh"
#include "hip/mfma/choose.cuh"

namespace ft::mma {

template <class Mma>
using Modded = portable::ModVariant<Mma, gpu::AnyMods>;

template <class Problem>
void modded(const gpu::Context& context, const Problem& p) {
  if (p.dtype == DType::Float16) return launch<gpu::Float16, Modded>(context, p);
  if (p.dtype == DType::BFloat16) return launch<gpu::BFloat16, Modded>(context, p);
  launch<float, Modded>(context, p);
}

template void modded(const gpu::Context&, const AttentionForward&);
template void modded(const gpu::Context&, const AttentionBackward&);

}  // namespace ft::mma
