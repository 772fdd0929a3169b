// From a problem to its shape and variant.
#pragma once

#include "gpu/attention/portable/launch.cuh"
#include "hip/mfma/families.h"
#include "hip/mfma/family.cuh"

namespace ft::mma {

template <class T, template <class> class Variant, class Problem>
void launch(const gpu::Context& context, const Problem& p) {
  using Its = Family<T, AttentionPath::PortableMfma>;
  using Shapes = Conditional<kIsSame<Problem, AttentionForward>, typename Its::Forward,
                             typename Its::Backward>;
  portable::launch_padded<Mfma<T>, Shapes, Variant<Mfma<T>>>(context, p);
}

// As on NVIDIA's chips, only 16-bit elements have a plain variant.
template <class T, class Problem>
void launch_built_in(const gpu::Context& context, const Problem& p) {
  if constexpr (sizeof(T) == 2) {
    if (portable::PlainVariant<Mfma<T>>::serves(p))
      return launch<T, portable::PlainVariant>(context, p);
  }
  launch<T, portable::GeneralVariant>(context, p);
}

}  // namespace ft::mma
