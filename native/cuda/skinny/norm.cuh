// The residual sum and the RMS norm ahead of a product of one token. Every block works them out for
// itself, which takes less time than a kernel of their own would, and the first also stores them.
#pragma once

#include "cuda/skinny/task.cuh"
#include "gpu/squares.cuh"

namespace ft::skinny {

template <class T>
FT_DEVICE float half_of(uint32_t pair, int half) {
  if constexpr (kIsFloat16<T>) return float(bit_cast<T>(uint16_t(pair >> 16 * half)));
  return bit_cast<float>(half ? pair & 0xFFFF0000u : pair << 16);
}

// Calls `visit` with each of the thread's places in the token, which are eight columns each.
template <class Visitor>
FT_DEVICE void each_place(const Params& p, Visitor visit) {
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < uint32_t(p.k) / 8; i += blockDim.x) visit(i);
}

FT_DEVICE float across_warp(float sum) {
  portable::unrolled<5>([&](int i) { sum += gpu::shuffle_xor(sum, 1 << i); });
  return sum;
}

// Of the elements times `unit`. Each thread reads only the places that it wrote.
template <class T>
FT_DEVICE float sum_of_squares(const Params& p, Words* row, float unit) {
  float sum = 0.f;
  each_place(p, [&](uint32_t i) {
    const Words pairs = row[i];
    portable::unrolled<4, 2>([&](int j, int half) {
      const float value = half_of<T>(pairs[j], half) * unit;
      sum += value * value;
    });
  });
  float* const of_warp = reinterpret_cast<float*>(row + p.k / 8);
  sum = across_warp(sum);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  return across_warp(threadIdx.x % 32 < blockDim.x / 32 ? of_warp[threadIdx.x % 32] : 0.f);
}

// Leaves the result in `row`, which has room for a float of each warp after it.
template <class T>
FT_DEVICE void normalise(const Params& p, Words* row) {
  constexpr uint32_t kOne = kIsFloat16<T> ? 0x3C00 : 0x3F80;
  const auto& norm = p.norm;
  const bool stores = blockIdx.x == 0;
  const auto* const weights = static_cast<const Words*>(norm.weight);
  const Words first_gains = weights[lesser<uint32_t>(threadIdx.x, p.k / 8 - 1)];
  each_place(p, [&](uint32_t i) {
    Words pairs = static_cast<const Words*>(norm.x)[i];
    if (norm.addend) {
      const Words addend = static_cast<const Words*>(norm.addend)[i];
      portable::unrolled<4>(
          [&](int j) { pairs[j] = multiply_add_pairs<T>(pairs[j], twice(kOne), addend[j]); });
      if (stores) static_cast<Words*>(norm.sum)[i] = pairs;
    }
    row[i] = pairs;
  });

  float squares = sum_of_squares<T>(p, row, 1.f);
  if (squares == kInfinity) {
    __syncthreads();
    squares = -sum_of_squares<T>(p, row, gpu::Squares::kShrink);
  }
  const float scale = gpu::Squares::inverse_root_mean(squares, p.k, norm.epsilon);
  if (stores && threadIdx.x == 0) *norm.rstd = scale;

  each_place(p, [&](uint32_t i) {
    Words pairs = row[i], gains = first_gains;
    if (i != threadIdx.x) gains = weights[i];
    portable::unrolled<4>([&](int j) {
      const auto at = [&](int half) {
        return half_of<T>(pairs[j], half) * scale * half_of<T>(gains[j], half);
      };
      pairs[j] = bit_cast<uint32_t>(mma::pair_of<T>(at(0), at(1)));
    });
    row[i] = pairs;
    if (stores) static_cast<Words*>(p.x.data)[i] = pairs;
  });
  __syncthreads();
}

// The whole block calls this, once the last kernel has ended.
template <class T>
FT_DEVICE const T* tokens_of(const Params& p, void* shared) {
  if (!p.norm.x) return static_cast<const T*>(p.x.data);
  void* const row = static_cast<char*>(shared) + p.token_place;
  normalise<T>(p, static_cast<Words*>(row));
  return static_cast<const T*>(row);
}

}  // namespace ft::skinny
