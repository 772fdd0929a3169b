// CUDA's spelling of what native/gpu needs.
#pragma once

#include <cuda_runtime.h>

#define GPU(name) cuda##name

namespace ft::gpu {

inline constexpr const char* kVendor = "CUDA";

// Gives an instantiated graph the addresses of `graph`, if nothing else differs.
inline bool update_graph(cudaGraphExec_t executable, cudaGraph_t graph) {
  cudaGraphExecUpdateResultInfo result;
  if (cudaGraphExecUpdate(executable, graph, &result) == cudaSuccess) return true;
  (void)cudaGetLastError();
  return false;
}

}  // namespace ft::gpu

#ifdef __CUDACC__
#include "cuda/intrinsics.cuh"
#endif
