// An emulated sm_90 without wgmma and TMA: enough for each of the portable paths. With
// EMULATED_CHIP it has another chip's capability and shared memory, and the same instructions.
#pragma once

#define API(name) cuda##name
#include "runtime.h"

namespace emulator {

inline int capability() {
  const char* given = std::getenv("EMULATED_CHIP");
  return given ? std::atoi(given) : 90;
}

// The most that a block may ask for.
inline size_t chip_shared_bytes() {
  const int chip = capability();
  return (chip == 75 ? 64 : chip == 80 ? 163 : chip == 90 || chip == 100 ? 227 : 99) << 10;
}

}  // namespace emulator

struct cudaDeviceProp {
  const char* name = "emulated GPU";
  int major = emulator::capability() / 10, minor = emulator::capability() % 10;
  int multiProcessorCount = emulator::kMultiprocessors;
  size_t sharedMemPerBlockOptin = 64 << 10;
  size_t totalGlobalMem = emulator::kMemoryBytes;
};
DOES(GetDeviceProperties, (cudaDeviceProp * properties, int), *properties = {})

enum { cudaHostAllocMapped };
DOES(HostAlloc, (void** data, size_t bytes, unsigned), *data = std::malloc(bytes))
DOES(FreeHost, (void* data), std::free(data))

struct cudaGraphExecUpdateResultInfo {};
DOES(GraphExecUpdate, (cudaGraphExec_t to, cudaGraph_t from, void*), *to = *from)

#ifdef __CUDACC__
#include "language.h"
#include "nvidia/ptx.h"

#define __grid_constant__

template <class T>
T __shfl_xor_sync(uint32_t, T value, int lanes) {
  return emulator::from_lane(value, emulator::lane() ^ lanes);
}
template <class T>
T __shfl_sync(uint32_t, T value, int source, int width = emulator::kLanes) {
  return emulator::from_lane(value, emulator::lane() / width * width + source % width);
}
inline uint32_t __reduce_max_sync(uint32_t, uint32_t value) {
  for (int lanes = 1; lanes < emulator::kLanes; lanes *= 2)
    value = std::max(value, __shfl_xor_sync(~0u, value, lanes));
  return value;
}
inline uint32_t __ballot_sync(uint32_t, bool holds) { return emulator::ballot(holds); }
inline void __syncwarp() { emulator::ballot(true); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

inline size_t __cvta_generic_to_shared(const void* pointer) {
  return static_cast<const char*>(pointer) - emulator::dynamic_shared();
}
inline void* __cvta_shared_to_generic(size_t address) {
  return emulator::dynamic_shared() + address;
}
inline float* __cvta_generic_to_global(float* pointer) { return pointer; }
#endif
