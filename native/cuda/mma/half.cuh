// The traits for 16-bit elements on tensor cores.
#pragma once

#include "cuda/mma/warp.cuh"

namespace ft::mma {

// Either operand is four 8 x 8 matrices, one to a register: [half of its 16][half of the depth].
template <class T>
struct HalfOperands : Warp<T> {
  static constexpr int kDepth = 16, kUnrolledDepth = kMaxHeadDim;

  struct A {
    uint32_t at[2][2];
  };
  using B = A;

  // The matrices are asked for in the order of mma.sync's registers, or it would have to move them.
  static FT_DEVICE A load_a(const T* corner, int stride) {
    A a;
    load<false>(a.at[0][0], a.at[1][0], a.at[0][1], a.at[1][1], down_first(corner, stride));
    return a;
  }

  static FT_DEVICE A load_a_down(const T* corner, int stride) {
    A a;
    load<true>(a.at[0][0], a.at[1][0], a.at[0][1], a.at[1][1], along_first(corner, stride));
    return a;
  }

  static FT_DEVICE B load_b(const T* corner, int stride) {
    B b;
    load<false>(b.at[0][0], b.at[0][1], b.at[1][0], b.at[1][1], along_first(corner, stride));
    return b;
  }

  static FT_DEVICE B load_b_down(const T* corner, int stride) {
    B b;
    load<true>(b.at[0][0], b.at[0][1], b.at[1][0], b.at[1][1], down_first(corner, stride));
    return b;
  }

  static FT_DEVICE A to_a(const typename Warp<T>::Block& block, int) {
    A a;
    portable::unrolled<2, 2>([&](int i, int half) {
      const auto pair = pair_of<T>(block.at[i][2 * half], block.at[i][2 * half + 1]);
      a.at[i][half] = reinterpret_cast<const uint32_t&>(pair);
    });
    return a;
  }

 private:
  // Each eight lanes name the rows of one of a block's quarters.
  static FT_DEVICE uint32_t down_first(const T* corner, int stride) {
    const uint32_t lane = threadIdx.x % 32;
    return shared_address(corner) + (lane % 16 * stride + lane / 16 * 8) * 2;
  }

  static FT_DEVICE uint32_t along_first(const T* corner, int stride) {
    const uint32_t lane = threadIdx.x % 32;
    return shared_address(corner) + ((lane / 16 * 8 + lane % 8) * stride + lane / 8 % 2 * 8) * 2;
  }

  template <bool kTransposed>
  static FT_DEVICE void load(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d, uint32_t address) {
    if constexpr (kTransposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                   : "r"(address));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                   : "r"(address));
    }
  }
};

// A lane's sums are two neighbours in each of two rows. From sm_80.
template <class T>
FT_DEVICE void multiply_add_16x8x16(float* top, float* bottom, const uint32_t (&a)[2][2],
                                    const uint32_t (&b)[2]) {
#define FT_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])         \
      : "r"(a[0][0]), "r"(a[1][0]), "r"(a[0][1]), "r"(a[1][1]), "r"(b[0]), "r"(b[1]))
  if constexpr (kIsSame<T, gpu::Float16>) {
    FT_MMA("f16");
  } else {
    FT_MMA("bf16");
  }
#undef FT_MMA
}

template <class T>
struct AmpereHalf : HalfOperands<T>, AsyncCopies {
  using Operand = typename HalfOperands<T>::A;

  static FT_DEVICE void multiply_add(typename Warp<T>::Block& sums, const Operand& a,
                                     const Operand& b) {
#pragma unroll
    for (int n = 0; n < 2; ++n)
      multiply_add_16x8x16<T>(sums.at[0] + 2 * n, sums.at[1] + 2 * n, a.at, b.at[n]);
  }
};

struct TuringHalf : HalfOperands<gpu::Float16>, DirectCopies {
  static FT_DEVICE void multiply_add(Block& sums, const A& a, const B& b) {
    portable::unrolled<2, 2>([&](int half, int n) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(sums.at[0][2 * n]), "+f"(sums.at[0][2 * n + 1]), "+f"(sums.at[1][2 * n]),
            "+f"(sums.at[1][2 * n + 1])
          : "r"(a.at[0][half]), "r"(a.at[1][half]), "r"(b.at[n][half]));
    });
  }
};

}  // namespace ft::mma
