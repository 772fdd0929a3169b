// From a problem to its shape and variant.
#pragma once

#include "cuda/mma/families.h"
#include "cuda/mma/family.cuh"
#include "gpu/attention/portable/launch.cuh"

namespace ft::mma {

template <class T, AttentionPath kPath, template <class> class Variant = portable::GeneralVariant,
          class Problem>
void launch_family(const gpu::Context& context, const Problem& p) {
  using Its = Family<T, kPath>;
  using Shapes = Conditional<kIsSame<Problem, AttentionForward>, typename Its::Forward,
                             typename Its::Backward>;
  portable::launch_padded<typename Its::Mma, Shapes, Variant<typename Its::Mma>>(context, p);
}

template <class T, template <class> class Variant = portable::GeneralVariant, class Problem>
void launch_ampere(const gpu::Context& context, const Problem& p) {
  p.path == AttentionPath::PortableSm86
      ? launch_family<T, AttentionPath::PortableSm86, Variant>(context, p)
      : launch_family<T, AttentionPath::PortableSm80, Variant>(context, p);
}

template <class T, class Problem>
void launch_short(const gpu::Context& context, const Problem& p) {
  using Variant = portable::GeneralVariant<Ampere<T>>;
  greater(p.head_dim, p.value_dim) <= 64
      ? portable::launch<Ampere<T>, Shape<Dim<64>, OneWarp>, Variant, kSm86Bytes>(context, p)
      : portable::launch<Ampere<T>, Shape<Dim<128>, OneWarp>, Variant, kSm86Bytes>(context, p);
}

template <class T>
void launch_ampere_half(const gpu::Context& context, const AttentionForward& p) {
  if (fits_one_warp(p, 2)) return launch_short<T>(context, p);
  using Plain = portable::PlainVariant<Ampere<T>>;
  Plain::serves(p) ? portable::launch_padded<Ampere<T>, PlainForward, Plain>(context, p)
                   : launch_ampere<T>(context, p);
}

// Only the largest tiles have a plain variant, which keeps the build short.
template <class T>
void launch_ampere_half(const gpu::Context& context, const AttentionBackward& p) {
  if (fits_one_warp(p, 2)) return launch_short<T>(context, p);
  using Plain = portable::PlainVariant<Ampere<T>>;
  p.path != AttentionPath::PortableSm86&& Plain::serves(p)
      ? portable::launch_padded<Ampere<T>, PlainBackward, Plain>(context, p)
      : launch_ampere<T>(context, p);
}

}  // namespace ft::mma
