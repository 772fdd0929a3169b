// The host's side of an emulated gfx942.
#pragma once

#define API(name) hip##name
#include "runtime.h"

struct hipDeviceProp_t {
  const char *name = "emulated MI300", *gcnArchName = "gfx942:sramecc+:xnack-";
  int major = 9, minor = 4, multiProcessorCount = emulator::kMultiprocessors;
  size_t sharedMemPerBlock = 64 << 10;
  size_t totalGlobalMem = emulator::kMemoryBytes;
};
DOES(GetDeviceProperties, (hipDeviceProp_t * properties, int), *properties = {})
DOES(RuntimeGetVersion, (int* version), *version = 60'300'000)

enum { hipHostMallocMapped = 1, hipHostMallocCoherent = 2 };
DOES(HostMalloc, (void** data, size_t bytes, unsigned), *data = std::malloc(bytes))
DOES(HostFree, (void* data), std::free(data))

// modules.cc defines the rest.
using hipModule_t = void*;
using hipFunction_t = void*;
enum hipFunction_attribute {
  HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
  HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
  HIP_FUNC_ATTRIBUTE_NUM_REGS
};
#define HIP_LAUNCH_PARAM_BUFFER_POINTER ((void*)1)
#define HIP_LAUNCH_PARAM_BUFFER_SIZE ((void*)2)
#define HIP_LAUNCH_PARAM_END ((void*)3)

hipError_t hipModuleLoadData(hipModule_t* module, const void* image);
hipError_t hipModuleUnload(hipModule_t module);
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name);
hipError_t hipFuncGetAttribute(int* value, hipFunction_attribute which, hipFunction_t function);
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t stream,
                                 void** parameters, void** extra);
