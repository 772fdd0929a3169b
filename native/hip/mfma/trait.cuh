// The MMA trait for the matrix cores of gfx90a, gfx942 and gfx950. gpu/attention/portable/tiles.cuh
// states the interface.
//
// In a 16 x 16 x 16 MFMA, lane 16 g + r holds A[r][4g + e], B[4g + e][r] and D[4g + e][r], for e
// from 0 to 3. So D lies as B does, and could not be the next product's A. Swapping the operands
// gives D's transpose, which can: then a block of sums and both operands all have row r, columns
// 4g to 4g + 3, and the weights reach the product with the values without a shuffle.
#pragma once

#include "gpu/attention/portable/tiles.cuh"
#include "hip/lds.h"

namespace ft::mma {

// These chips have no 16-byte copy into LDS, so tiles pass through registers.
struct RegisterCopies {
  static FT_DEVICE void copy(void* to, const void* from, bool wanted) {
    // A struct would go by way of scratch memory.
    using Chunk = uint32_t __attribute__((vector_size(portable::kChunkBytes), may_alias));
    *static_cast<Chunk*>(to) = wanted ? *static_cast<const Chunk*>(from) : Chunk{};
  }

  static FT_DEVICE void commit_copies() {}

  template <int kPending>
  static FT_DEVICE void await_copies() {}
};

template <class T>
struct Mfma : RegisterCopies {
  using Element = T;
  static constexpr int kLaneRows = 1, kLaneColumns = 4, kColumnsPerDraw = 2,
                       kRowLaneBits = 0b110000;
  static constexpr int kDepth = 16, kUnrolledDepth = 64;

  struct Block {
    float at[kLaneRows][kLaneColumns];
  };
  using A = gpu::Pack<T, kLaneColumns>;
  using B = A;

  static FT_DEVICE int row(int) { return threadIdx.x % 16; }
  static FT_DEVICE int column(int j) { return portable::lane_index() / 16 * 4 + j; }

  template <class Combine>
  static FT_DEVICE float across_row(float value, Combine combine) {
    value = combine(value, gpu::shuffle_xor(value, 16));
    return combine(value, gpu::shuffle_xor(value, 32));
  }

  static FT_DEVICE void store(T* corner, int stride, const Block& block) {
    *reinterpret_cast<A*>(corner + row(0) * stride + column(0)) = to_a(block, 0);
  }

  static FT_DEVICE A load_a(const T* corner, int stride) {
    return *reinterpret_cast<const A*>(corner + row(0) * stride + column(0));
  }

  static FT_DEVICE A load_a_down(const T* corner, int stride) {
    A a;
    portable::unrolled<4>([&](int j) { a[j] = corner[column(j) * stride + row(0)]; });
    return a;
  }

  static FT_DEVICE B load_b(const T* corner, int stride) { return load_a(corner, stride); }
  static FT_DEVICE B load_b_down(const T* corner, int stride) {
    return load_a_down(corner, stride);
  }

  static FT_DEVICE A to_a(const Block& block, int) {
    A a;
    portable::unrolled<4>([&](int j) { a[j] = T(block.at[0][j]); });
    return a;
  }

  static FT_DEVICE void multiply_add(Block& sums, const A& a, const B& b) {
    sums = bit_cast<Block>(mfma(b, a, bit_cast<Floats>(sums)));
  }

  static FT_DEVICE void add_to_global(float* sum, float value) { atomicAdd(sum, value); }
  static FT_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }

 private:
  using Floats = float __attribute__((vector_size(16)));
  using Halves = _Float16 __attribute__((vector_size(8)));
  using Shorts = short __attribute__((vector_size(8)));

  // The three zeros turn off broadcasts between lanes.
  static FT_DEVICE Floats mfma(const A& left, const A& right, Floats sums) {
    if constexpr (kIsSame<T, gpu::Float16>) {
      return __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Halves>(left), bit_cast<Halves>(right),
                                                   sums, 0, 0, 0);
    } else if constexpr (kIsSame<T, gpu::BFloat16>) {
      return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Shorts>(left),
                                                       bit_cast<Shorts>(right), sums, 0, 0, 0);
    } else {
      // This one is four deep, with depth g in lane 16 g + r. The order of a sum's terms is free,
      // so the e-th takes depths 4g + e. A step is summed apart, so that a long sum rounds less.
      Floats step{};
      portable::unrolled<4>([&](int e) {
        step = __builtin_amdgcn_mfma_f32_16x16x4f32(left[e], right[e], step, 0, 0, 0);
      });
      return sums + step;
    }
  }
};

}  // namespace ft::mma
