// CUDA's spelling of what native/gpu needs.
#pragma once

#include <cuda_runtime.h>

#define GPU(name) cuda##name
// A kernel parameter that is indexed where it lies, and not copied to each thread.
#define FT_GRID_CONSTANT __grid_constant__

namespace ft::gpu {

inline constexpr const char* kVendor = "CUDA";
inline constexpr int kWarpSize = 32;

// Gives an instantiated graph the addresses of `graph`, if nothing else differs.
inline bool update_graph(cudaGraphExec_t executable, cudaGraph_t graph) {
  cudaGraphExecUpdateResultInfo result;
  if (cudaGraphExecUpdate(executable, graph, &result) == cudaSuccess) return true;
  (void)cudaGetLastError();
  return false;
}

}  // namespace ft::gpu

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace ft::gpu {

using Float16 = __half;
using BFloat16 = __nv_bfloat16;

__device__ __forceinline__ void sync_warp() { __syncwarp(); }

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int lanes) {
  return __shfl_xor_sync(~0u, value, lanes);
}

}  // namespace ft::gpu
#endif
