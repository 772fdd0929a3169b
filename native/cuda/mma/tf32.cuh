// The trait for float32 on tensor cores. Each element is split into two TF32 numbers, and three of
// the four products between them give float32's accuracy.
#pragma once

#include "cuda/mma/warp.cuh"

namespace ft::mma {

// The order of a sum's terms is free, so a lane takes the depths that are its columns in a block,
// and not those that PTX assigns. A block then becomes an operand with no shuffle.
struct AmpereFloat : Warp<float>, AsyncCopies {
  static constexpr int kDepth = 16, kUnrolledDepth = 32;

  // Laid out as a block whose rows are the operand's 16 and whose columns are the depth.
  struct A {
    uint32_t high[2][4], low[2][4];
  };
  using B = A;

  static FT_DEVICE A to_a(const Block& block, int = 0) {
    constexpr uint32_t kLastPlace = 1 << 13;
    A a;
    portable::unrolled<2, 4>([&](int i, int j) {
      a.high[i][j] = (__float_as_uint(block.at[i][j]) + kLastPlace / 2) & ~(kLastPlace - 1);
      a.low[i][j] = __float_as_uint(block.at[i][j] - __uint_as_float(a.high[i][j]));
    });
    return a;
  }

  static FT_DEVICE A load_a(const float* corner, int stride) {
    const float* own = corner + row(0) * stride + column(0);
    Block block;
    portable::unrolled<2, 2>([&](int i, int half) {
      const float2 pair = *reinterpret_cast<const float2*>(own + 8 * i * stride + 8 * half);
      block.at[i][2 * half] = pair.x;
      block.at[i][2 * half + 1] = pair.y;
    });
    return to_a(block);
  }

  static FT_DEVICE A load_a_down(const float* corner, int stride) {
    const float* own = corner + column(0) * stride + row(0);
    Block block;
    portable::unrolled<2, 4>(
        [&](int i, int j) { block.at[i][j] = own[(j / 2 * 8 + j % 2) * stride + 8 * i]; });
    return to_a(block);
  }

  static FT_DEVICE B load_b(const float* corner, int stride) { return load_a(corner, stride); }
  static FT_DEVICE B load_b_down(const float* corner, int stride) {
    return load_a_down(corner, stride);
  }

  // Tensor cores truncate as they accumulate, which would drag a long sum towards 0. So a step is
  // summed apart, small terms first, and joins the rest by an addition that rounds.
  static FT_DEVICE void multiply_add(Block& sums, const A& a, const B& b) {
    Block step{};
    add_product(step, a.low, b.high);
    add_product(step, a.high, b.low);
    add_product(step, a.high, b.high);
    portable::unrolled<2, 4>([&](int i, int j) { sums.at[i][j] += step.at[i][j]; });
  }

 private:
  static FT_DEVICE void add_product(Block& sums, const uint32_t (&a)[2][4],
                                    const uint32_t (&b)[2][4]) {
    portable::unrolled<2, 2>([&](int half, int n) {
      const int k = 2 * half;
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sums.at[0][2 * n]), "+f"(sums.at[0][2 * n + 1]), "+f"(sums.at[1][2 * n]),
            "+f"(sums.at[1][2 * n + 1])
          : "r"(a[0][k]), "r"(a[1][k]), "r"(a[0][k + 1]), "r"(a[1][k + 1]), "r"(b[n][k]),
            "r"(b[n][k + 1]));
    });
  }
};

}  // namespace ft::mma
