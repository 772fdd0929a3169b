// What NVIDIA's MMA traits share: where a block's sums lie, and how tiles reach shared memory.
// gpu/attention/portable/tiles.cuh states the interface.
#pragma once

#include "gpu/attention/portable/tiles.cuh"

namespace ft::mma {

FT_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Two neighbours in a row, narrowed by one instruction where the chip has it.
template <class T>
FT_DEVICE auto pair_of(float first, float second) {
  if constexpr (kIsSame<T, gpu::Float16>) {
    return __floats2half2_rn(first, second);
  } else if constexpr (kIsSame<T, gpu::BFloat16>) {
    return __floats2bfloat162_rn(first, second);
  } else {
    return float2{first, second};
  }
}

// A block is two of mma.sync's 16 x 8 accumulators, side by side. Quad g holds rows g and g + 8,
// and its lane t columns 2t, 2t + 1, 2t + 8 and 2t + 9.
template <class T>
struct Warp {
  using Element = T;
  static constexpr int kLaneRows = 2, kLaneColumns = 4, kColumnsPerDraw = 4, kRowLaneBits = 0b11;

  struct Block {
    float at[kLaneRows][kLaneColumns];
  };

  static FT_DEVICE int row(int i) { return threadIdx.x % 32 / 4 + 8 * i; }
  static FT_DEVICE int column(int j) { return threadIdx.x % 4 * 2 + (j / 2 * 8 + j % 2); }

  template <class Combine>
  static FT_DEVICE float across_row(float value, Combine combine) {
    value = combine(value, gpu::shuffle_xor(value, 1));
    return combine(value, gpu::shuffle_xor(value, 2));
  }

  static FT_DEVICE void store(T* corner, int stride, const Block& block) {
    T* own = corner + row(0) * stride + column(0);
    portable::unrolled<2, 2>([&](int i, int half) {
      auto pair = pair_of<T>(block.at[i][2 * half], block.at[i][2 * half + 1]);
      *reinterpret_cast<decltype(pair)*>(own + 8 * i * stride + 8 * half) = pair;
    });
  }

  // In a kernel that has a fence, atomicAdd becomes an instruction that waits for a reply.
  static FT_DEVICE void add_to_global(float* sum, float value) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(__cvta_generic_to_global(sum)), "f"(value));
  }

  static FT_DEVICE float exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }
};

// The target of a copy that has a cache hint, for each lane of a whole warp. The shuffle hides how
// it is made up: given a part of it in a uniform register, ptxas 13.0 writes an illegal
// instruction.
FT_DEVICE uint32_t hinted_address(const void* to) {
  return __shfl_sync(~0u, shared_address(to), threadIdx.x % 32);
}

// From sm_80.
struct AsyncCopies {
  static FT_DEVICE void copy(void* to, const void* from, bool wanted) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(wanted ? 16 : 0));
  }

  static FT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

  template <int kPending>
  static FT_DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  }
};

// Through registers. The loads are read-only ones, so a tile's may all pass its stores.
struct DirectCopies {
  static FT_DEVICE void copy(void* to, const void* from, bool wanted) {
    *static_cast<uint4*>(to) = wanted ? __ldg(static_cast<const uint4*>(from)) : uint4{};
  }

  static FT_DEVICE void commit_copies() {}

  template <int kPending>
  static FT_DEVICE void await_copies() {}
};

}  // namespace ft::mma
