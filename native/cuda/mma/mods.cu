#include "cuda/mma/choose.cuh"
#include "gpu/attention/portable/mod_variant.cuh"

namespace ft::mma {
namespace {

template <class Mma>
using Variant = portable::ModVariant<Mma, gpu::AnyMods>;

template <class T, class Problem>
void launch_typed(const gpu::Context& context, const Problem& p) {
  if (p.path != AttentionPath::PortableSm75) return launch_ampere<T, Variant>(context, p);
  launch_family<T, AttentionPath::PortableSm75, Variant>(context, p);
}

template <class Problem>
void launch_modded(const gpu::Context& context, const Problem& p) {
  if (p.dtype == DType::Float16) return launch_typed<gpu::Float16>(context, p);
  if (p.dtype == DType::BFloat16) return launch_typed<gpu::BFloat16>(context, p);
  launch_typed<float>(context, p);
}

}  // namespace

void modded(const gpu::Context& context, const AttentionForward& problem) {
  launch_modded(context, problem);
}

void modded(const gpu::Context& context, const AttentionBackward& problem) {
  launch_modded(context, problem);
}

}  // namespace ft::mma
