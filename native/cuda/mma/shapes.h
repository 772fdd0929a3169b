// The portable kernels' tiles on NVIDIA's chips, by padded head dim.
//
// A warp with 16 rows reads an operand from shared memory for every two products, and that is the
// limit; with 32 rows it is the tensor cores. So warps take 32 wherever registers allow.
#pragma once

#include "gpu/attention/portable/shapes.h"

namespace ft::mma {

// The shared memory that a thread block may have.
inline constexpr size_t kSm75Bytes = 64 << 10, kSm80Bytes = 163 << 10, kSm86Bytes = 99 << 10;

// clang-format off

// 16 bits, from sm_80. All the forward shapes fit 99 KB, and let larger chips run several blocks.
using PlainForward = Shapes<kSm86Bytes,
    Shape<Queries<128>, Keys<128>, Warps<4>>,
    Shape<Queries<128>, Keys<64>, Warps<4>>,
    Shape<Queries<64>, Keys<64>, Warps<4>>>;

// The options need registers and code for each score that a lane holds, so it holds fewer.
using GeneralForward = Shapes<kSm86Bytes,
    Shape<Queries<64>, Keys<64>, Warps<4>>,
    Shape<Queries<64>, Keys<64>, Warps<4>>,
    Shape<Queries<64>, Keys<32>, Warps<4>>>;

// dK and dV take half the registers at 128 keys of 128, or 64 of 256.
using PlainBackward = Shapes<kSm80Bytes,
    Shape<Queries<128>, Keys<128>, Warps<8>, Buffers<3>>,
    Shape<Queries<64>, Keys<128>, Warps<8>, Buffers<3>>,
    Shape<Queries<64>, Keys<64>, Warps<8>, Buffers<2>>>;

using Sm80Backward = Shapes<kSm80Bytes,
    Shape<Queries<64>, Keys<64>, Warps<4>, Buffers<2>>,
    Shape<Queries<64>, Keys<128>, Warps<8>, Buffers<3>>,
    Shape<Queries<64>, Keys<64>, Warps<8>, Buffers<2>>>;

using Sm86Backward = Shapes<kSm86Bytes,
    Shape<Queries<64>, Keys<64>, Warps<4>, Buffers<2>>,
    Shape<Queries<64>, Keys<64>, Warps<8>, Buffers<2>>,
    Shape<Queries<32>, Keys<32>, Warps<4>, Buffers<3>>>;

// For sequences that would leave those tiles mostly padding. A block is one warp, and many share a
// multiprocessor, whose loads then overlap.
using OneWarp = Shape<Queries<16>, Keys<16>, Warps<1>, Buffers<3>>;

// Float32, from sm_80. Three products to each load leave no need for 32 rows.
using FloatForward = Shapes<kSm86Bytes,
    Shape<Queries<64>, Keys<32>, Warps<4>>,
    Shape<Queries<64>, Keys<32>, Warps<4>>,
    Shape<Queries<64>, Keys<16>, Warps<4>>>;

using Sm80FloatBackward = Shapes<kSm80Bytes,
    Shape<Queries<32>, Keys<32>, Warps<4>, Buffers<3>>,
    Shape<Queries<32>, Keys<32>, Warps<4>, Buffers<2>>,
    Shape<Queries<32>, Keys<32>, Warps<8>, Buffers<2>>>;

using Sm86FloatBackward = Shapes<kSm86Bytes,
    Shape<Queries<32>, Keys<32>, Warps<4>, Buffers<3>>,
    Shape<Queries<32>, Keys<32>, Warps<4>, Buffers<2>>,
    Shape<Queries<16>, Keys<32>, Warps<4>, Buffers<1>>>;

// On Turing, shared memory sets every shape.
using TuringForward = Shapes<kSm75Bytes,
    Shape<Queries<64>, Keys<64>, Warps<4>>,
    Shape<Queries<128>, Keys<32>, Warps<8>>,
    Shape<Queries<64>, Keys<16>, Warps<4>>>;

using TuringBackward = Shapes<kSm75Bytes,
    Shape<Queries<64>, Keys<64>, Warps<8>, Buffers<2>>,
    Shape<Queries<32>, Keys<64>, Warps<8>, Buffers<2>>,
    Shape<Queries<16>, Keys<32>, Warps<4>, Buffers<2>>>;

using TuringFloatForward = Shapes<kSm75Bytes,
    Shape<Queries<128>, Keys<32>, Warps<8>>,
    Shape<Queries<64>, Keys<16>, Warps<4>>,
    Shape<Queries<16>, Keys<16>, Warps<1>>>;

using TuringFloatBackward = Shapes<kSm75Bytes,
    Shape<Queries<32>, Keys<32>, Warps<4>, Buffers<2>>,
    Shape<Queries<16>, Keys<32>, Warps<4>, Buffers<2>>,
    Shape<Queries<16>, Keys<16>, Warps<4>, Buffers<1>>>;

// clang-format on

}  // namespace ft::mma
