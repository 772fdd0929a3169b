// From a problem to its shape and variant.
#pragma once

#include "cuda/mma/families.h"
#include "cuda/mma/shapes.h"
#include "cuda/mma/traits.cuh"
#include "gpu/attention/portable/launch.cuh"

namespace ft::mma {

template <class Mma, class Shapes, class Variant = portable::GeneralVariant<Mma>, class Problem>
void launch(const gpu::Context& context, const Problem& p) {
  const int dim = greater(p.head_dim, p.value_dim);
  if (dim <= 64) {
    portable::launch<Mma, typename Shapes::Dim64, Variant, Shapes::kBudget>(context, p);
  } else if (dim <= 128) {
    portable::launch<Mma, typename Shapes::Dim128, Variant, Shapes::kBudget>(context, p);
  } else {
    portable::launch<Mma, typename Shapes::Dim256, Variant, Shapes::kBudget>(context, p);
  }
}

template <class T>
void launch_ampere_half(const gpu::Context& context, const AttentionForward& p) {
  using Plain = portable::PlainVariant<Ampere<T>>;
  Plain::serves(p) ? launch<Ampere<T>, PlainForward, Plain>(context, p)
                   : launch<Ampere<T>, GeneralForward>(context, p);
}

// Only the largest tiles have a plain variant, which keeps the build short.
template <class T>
void launch_ampere_half(const gpu::Context& context, const AttentionBackward& p) {
  using Plain = portable::PlainVariant<Ampere<T>>;
  if (p.path == AttentionPath::PortableSm86) return launch<Ampere<T>, Sm86Backward>(context, p);
  Plain::serves(p) ? launch<Ampere<T>, PlainBackward, Plain>(context, p)
                   : launch<Ampere<T>, Sm80Backward>(context, p);
}

}  // namespace ft::mma
