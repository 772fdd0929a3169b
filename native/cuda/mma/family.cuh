#pragma once

#include "cuda/mma/shapes.h"
#include "cuda/mma/traits.cuh"

namespace ft::mma {

// The trait and the shapes with which a path runs the general variant, and mods.
template <class T, AttentionPath kPath>
struct Family {
  static constexpr bool kTuring = kPath == AttentionPath::PortableSm75;

  template <class Float, class Half>
  using ByWidth = Conditional<sizeof(T) == 4, Float, Half>;

  using Mma = Conditional<kTuring, Turing<T>, Ampere<T>>;
  using Forward = Conditional<kTuring, ByWidth<TuringFloatForward, TuringForward>,
                              ByWidth<FloatForward, GeneralForward>>;
  using Backward = Conditional<
      kTuring, ByWidth<TuringFloatBackward, TuringBackward>,
      Conditional<kPath == AttentionPath::PortableSm86, ByWidth<Sm86FloatBackward, Sm86Backward>,
                  ByWidth<Sm80FloatBackward, Sm80Backward>>>;
};

}  // namespace ft::mma
