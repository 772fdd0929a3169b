// The trait for what Turing's tensor cores lack: float32, and bfloat16, which is widened as it is
// read. A lane holds the whole depth of a step for each of its own rows and columns.
#pragma once

#include "cuda/mma/warp.cuh"

namespace ft::mma {

template <class T>
struct TuringFma : Warp<T>, DirectCopies {
  using Warp<T>::row;
  using Warp<T>::column;
  using Block = typename Warp<T>::Block;
  static constexpr int kDepth = 4, kUnrolledDepth = 4;

  struct A {
    float at[2][kDepth];
  };
  struct B {
    float at[4][kDepth];
  };

  static FT_DEVICE A load_a(const T* corner, int stride) {
    A a;
    portable::unrolled<2>([&](int i) { read(a.at[i], corner + row(i) * stride); });
    return a;
  }

  static FT_DEVICE B load_b(const T* corner, int stride) {
    B b;
    portable::unrolled<4>([&](int j) { read(b.at[j], corner + column(j) * stride); });
    return b;
  }

  static FT_DEVICE A load_a_down(const T* corner, int stride) {
    A a;
    portable::unrolled<2, kDepth>(
        [&](int i, int k) { a.at[i][k] = widen(corner[k * stride + row(i)]); });
    return a;
  }

  static FT_DEVICE B load_b_down(const T* corner, int stride) {
    B b;
    portable::unrolled<2, kDepth>([&](int half, int k) {
      float pair[2];
      read(pair, corner + k * stride + column(2 * half));
      b.at[2 * half][k] = pair[0];
      b.at[2 * half + 1][k] = pair[1];
    });
    return b;
  }

  static FT_DEVICE A to_a(const Block& block, int depth) {
    A a;
    portable::unrolled<2, kDepth>([&](int i, int k) {
      const float offered = depth < 8 ? block.at[i][k % 2] : block.at[i][2 + k % 2];
      a.at[i][k] = __shfl_sync(~0u, offered, (depth + k) % 8 / 2, 4);
    });
    return a;
  }

  // A step is summed apart, so that a long sum is rounded a quarter as often.
  static FT_DEVICE void multiply_add(Block& sums, const A& a, const B& b) {
    portable::unrolled<2, 4>([&](int i, int j) {
      float step = a.at[i][0] * b.at[j][0];
#pragma unroll
      for (int k = 1; k < kDepth; ++k) step = fmaf(a.at[i][k], b.at[j][k], step);
      sums.at[i][j] += step;
    });
  }

 private:
  static FT_DEVICE float widen(float value) { return value; }
  static FT_DEVICE float widen(gpu::BFloat16 value) {
    return __uint_as_float(uint32_t(__bfloat16_as_ushort(value)) << 16);
  }

  template <int kCount>
  static FT_DEVICE void read(float (&values)[kCount], const T* from) {
    const auto pack = *reinterpret_cast<const gpu::Pack<T, kCount>*>(from);
    portable::unrolled<kCount>([&](int i) { values[i] = widen(pack[i]); });
  }
};

}  // namespace ft::mma
