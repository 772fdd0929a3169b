// CUDA's spelling of what native/gpu needs.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <string>

#define GPU(name) cuda##name

namespace ft::gpu {

inline constexpr const char* kVendor = "CUDA";

using Properties = cudaDeviceProp;

inline std::string architecture_of(const Properties& properties) {
  return "sm_" + std::to_string(properties.major * 10 + properties.minor);
}

inline size_t most_shared_bytes(const Properties& properties) {
  return properties.sharedMemPerBlockOptin;
}

inline constexpr int64_t most_blocks(int /* threads */) { return INT32_MAX; }

// Host memory that kernels can write.
inline cudaError_t allocate_mapped(void** data, size_t bytes) {
  return cudaHostAlloc(data, bytes, cudaHostAllocMapped);
}
inline cudaError_t free_mapped(void* data) { return cudaFreeHost(data); }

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
