// HIP's spelling of what native/gpu needs. docs/contributing/amd.md says where the runtimes differ.
#pragma once

#include <hip/hip_runtime_api.h>

#include <cstdint>
#include <string>

#define GPU(name) hip##name

namespace ft::gpu {

inline constexpr const char* kVendor = "HIP";

// ROCm 6 changed this struct, and gave the function that fills it a new symbol. The old symbol
// still fills the old struct, so whichever headers built the addon, the two agree.
using Properties = hipDeviceProp_t;

// Throws for a chip that has no kernels here.
std::string architecture_of(const Properties& properties);

inline size_t most_shared_bytes(const Properties& properties) {
  return properties.sharedMemPerBlock;
}

// A dispatch counts its threads, not its blocks, in 32 bits.
inline constexpr int64_t most_blocks(int threads) { return UINT32_MAX / threads; }

// Host memory that kernels can write.
inline hipError_t allocate_mapped(void** data, size_t bytes) {
  return hipHostMalloc(data, bytes, hipHostMallocMapped | hipHostMallocCoherent);
}
inline hipError_t free_mapped(void* data) { return hipHostFree(data); }

// HIP does not promise that an update leaves a launch in flight alone, so each capture is
// instantiated afresh.
inline bool update_graph(hipGraphExec_t, hipGraph_t) { return false; }

}  // namespace ft::gpu

#ifdef __HIPCC__
#include "hip/intrinsics.cuh"
#endif
