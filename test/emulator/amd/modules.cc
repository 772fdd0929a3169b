// Loads and launches the images of compiler.cc.
#include <dlfcn.h>
#include <unistd.h>

#include <filesystem>

#include "amd/entry.h"
#include "hip/hip_runtime_api.h"

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  char* space;
  const ssize_t bytes = std::strtol(static_cast<const char*>(image), &space, 10);
  std::string name = std::filesystem::temp_directory_path() / "flashtrace-XXXXXX";
  const int file = mkstemp(name.data());
  const bool written = write(file, space + 1, bytes) == bytes;
  close(file);
  *module = written ? dlopen(name.c_str(), RTLD_NOW) : nullptr;
  unlink(name.c_str());
  return *module ? hipSuccess : hipErrorInvalidValue;
}

// A graph may outlive its module, and holds objects whose destructors are there.
hipError_t hipModuleUnload(hipModule_t) { return hipSuccess; }

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  *function = dlsym(module, (std::string("entry_") + name).c_str());
  return *function ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipFuncGetAttribute(int* value, hipFunction_attribute which, hipFunction_t) {
  constexpr int kThreads = 1024, kStaticSharedBytes = 0, kRegisters = 64;
  *value = which == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kThreads
           : which == HIP_FUNC_ATTRIBUTE_NUM_REGS            ? kRegisters
                                                             : kStaticSharedBytes;
  return hipSuccess;
}

// `parameters` serves only for a kernel that has one.
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t stream,
                                 void** parameters, void** extra) {
  if (parameters && extra) return hipErrorInvalidValue;
  const void* bytes = parameters ? parameters[0] : extra ? extra[1] : nullptr;
  size_t taken = 0;
  const auto kernel =
      reinterpret_cast<emulator::Entry>(function)(static_cast<const char*>(bytes), &taken);
  if (extra && taken != *static_cast<size_t*>(extra[3])) return hipErrorInvalidValue;
  stream->expect_current();
  stream->queue([=] {
    emulator::run_grid({grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, kernel);
  });
  return hipSuccess;
}
