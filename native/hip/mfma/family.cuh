// The portable kernels' tiles on AMD's chips, by padded head dim.
//
// LDS sets every shape, and none has been timed. A block has at most one wavefront for each of a
// compute unit's four SIMDs, which leaves a lane 512 registers.
#pragma once

#include "gpu/attention/portable/shapes.h"
#include "hip/mfma/trait.cuh"

namespace ft::mma {

// clang-format off

using HalfForward = Shapes<gpu::kLdsBytes,
    Shape<Queries<64>, Keys<64>, Warps<4>>,
    Shape<Queries<64>, Keys<64>, Warps<4>>,
    Shape<Queries<64>, Keys<16>, Warps<4>>>;

using HalfBackward = Shapes<gpu::kLdsBytes,
    Shape<Queries<64>, Keys<64>, Warps<4>, Buffers<2>>,
    Shape<Queries<32>, Keys<64>, Warps<4>, Buffers<2>>,
    Shape<Queries<16>, Keys<32>, Warps<4>, Buffers<2>>>;

using FloatForward = Shapes<gpu::kLdsBytes,
    Shape<Queries<64>, Keys<64>, Warps<4>>,
    Shape<Queries<64>, Keys<16>, Warps<4>>,
    Shape<Queries<16>, Keys<16>, Warps<1>>>;

using FloatBackward = Shapes<gpu::kLdsBytes,
    Shape<Queries<32>, Keys<32>, Warps<4>, Buffers<2>>,
    Shape<Queries<16>, Keys<32>, Warps<4>, Buffers<2>>,
    Shape<Queries<16>, Keys<16>, Warps<4>, Buffers<1>>>;

// clang-format on

// The trait and the shapes with which the one path runs every variant.
template <class T, AttentionPath>
struct Family {
  using Mma = Mfma<T>;
  using Forward = Conditional<sizeof(T) == 4, FloatForward, HalfForward>;
  using Backward = Conditional<sizeof(T) == 4, FloatBackward, HalfBackward>;
};

}  // namespace ft::mma
