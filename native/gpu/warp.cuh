// What a whole warp works out together.
#pragma once

#include "gpu/pack.cuh"

namespace ft::gpu {

// `total` starts as the lane's own amount, and becomes the warp's. The earlier lanes' amounts are
// added to `before`.
template <class T>
FT_DEVICE void scan_warp(T& before, T& total) {
#pragma unroll
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
    const T other = shuffle_xor(total, lanes);
    if (threadIdx.x & lanes) before += other;
    total += other;
  }
}

}  // namespace ft::gpu
