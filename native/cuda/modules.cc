// Loading and launching code that was compiled at run time.
#include "gpu/modules.h"

#include <cstring>

#include "cuda/driver.h"
#include "cuda/sm90/encode_map.h"
#include "gpu/blas.h"

namespace ft::gpu {
namespace {

struct Driver {
#define FT_IMPORT(name) decltype(cu##name)* name = FT_DRIVER_FUNCTION(cu##name)
  FT_IMPORT(FuncGetAttribute);
  FT_IMPORT(FuncSetAttribute);
  FT_IMPORT(GetErrorString);
  FT_IMPORT(LaunchKernelEx);
  FT_IMPORT(ModuleGetFunction);
  FT_IMPORT(ModuleLoadData);
  FT_IMPORT(ModuleUnload);
#undef FT_IMPORT

  template <class... Words>
  void check(CUresult status, const Words&... doing) const {
    if (status == CUDA_SUCCESS) return;
    const char* reason = "an unknown error";
    GetErrorString(status, &reason);
    // The codes from 700 on are left by an earlier kernel, but for a launch that asks too much.
    const bool refused =
        status < CUDA_ERROR_ILLEGAL_ADDRESS || status == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
    throw Error(status == CUDA_ERROR_OUT_OF_MEMORY ? "OUT_OF_MEMORY"
                : refused                          ? "INVALID_ARGUMENT"
                                                   : "DEVICE_ERROR",
                "CUDA failed while ", doing..., ": ", reason);
  }

  int attribute(CUfunction function, CUfunction_attribute which) const {
    int value;
    check(FuncGetAttribute(&value, which, function), "describing a kernel");
    return value;
  }
};

const Driver& driver() {
  static const Driver found;
  return found;
}

// Only Hopper's code is sure to have the wait in it, and a graph holds such a launch from
// CUDA 12.3.
bool can_start_early(const Context& context) {
  static const int version = [] {
    int found;
    check(cudaDriverGetVersion(&found), "asking the driver's version");
    return found;
  }();
  return context.capability == 90 && version >= 12030;
}

// The arguments are given by their addresses, or else packed as `extra` says.
void launch_function(const Context& context, CUfunction function, const Generated& shape,
                     Start start, const void** arguments, void** extra = nullptr) {
  CUlaunchAttribute early{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  early.value.programmaticStreamSerializationAllowed = 1;
  const auto &grid = shape.grid, &block = shape.block;
  const CUlaunchConfig config{grid[0],
                              grid[1],
                              grid[2],
                              block[0],
                              block[1],
                              block[2],
                              shape.shared_bytes,
                              context.stream,
                              &early,
                              start == Start::Early && can_start_early(context)};
  driver().check(driver().LaunchKernelEx(&config, function, const_cast<void**>(arguments), extra),
                 "launching a kernel");
}

// The kernel's parameters, with its tensor maps. A matrix that is not aligned for one is copied
// first.
std::vector<char> with_maps(const Context& context, const Generated& kernel) {
  std::vector<char> parameters = kernel.parameters;
  for (const auto& [elements, pitch, rows, columns, offset] : kernel.maps) {
    const Operand x = reinterpret_cast<uintptr_t>(elements.data) % 16 == 0
                          ? Operand{elements.data, false, pitch}
                          : pack(context, {elements, {0, pitch, 1}}, 1, rows, columns);
    if (context.dry_run) continue;
    const CUtensorMap map = sm90::encode_map({const_cast<void*>(x.data), 0, x.pitch, 0},
                                             elements.dtype, 1, rows, 1, columns, 64, false);
    std::memcpy(&parameters[offset], &map, sizeof(map));
  }
  return parameters;
}

}  // namespace

Modules::~Modules() {
  for (void* module : modules_) driver().ModuleUnload(CUmodule(module));
}

std::vector<LoadedKernel> Modules::load(const std::string& image,
                                        const std::vector<std::string>& entries) {
  const Driver& cu = driver();
  CUmodule module;
  cu.check(cu.ModuleLoadData(&module, image.c_str()), "loading compiled code");
  modules_.push_back(module);
  std::vector<LoadedKernel> kernels;
  for (const std::string& entry : entries) {
    CUfunction function;
    cu.check(cu.ModuleGetFunction(&function, module, entry.c_str()), "finding the kernel ", entry);
    kernels.push_back(
        {int32_t(functions_.size()), cu.attribute(function, CU_FUNC_ATTRIBUTE_NUM_REGS)});
    functions_.push_back(
        {function, cu.attribute(function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)});
  }
  return kernels;
}

void Modules::launch(const Context& context, const Generated& kernel, const void* whole,
                     Start start) {
  const Driver& cu = driver();
  Function& function = function_of(kernel);
  const auto& grid = kernel.grid;
  if (kernel.shared_bytes > function.reserved_bytes) {
    cu.check(
        cu.FuncSetAttribute(CUfunction(function.handle),
                            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes),
        "reserving ", kernel.shared_bytes, " bytes of shared memory");
    function.reserved_bytes = kernel.shared_bytes;
  }
  std::vector<char> parameters = with_maps(context, kernel);
  if (context.dry_run || !(grid[0] && grid[1] && grid[2])) return;
  // With tensor maps it is one struct, which only the driver can place at their alignment.
  if (!kernel.maps.empty()) whole = parameters.data();
  size_t bytes = parameters.size();
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, parameters.data(), CU_LAUNCH_PARAM_BUFFER_SIZE,
                   &bytes, CU_LAUNCH_PARAM_END};
  launch_function(context, CUfunction(function.handle), kernel, start, whole ? &whole : nullptr,
                  bytes && !whole ? extra : nullptr);
}

bool start_early(const Context& context, const void* kernel, const Grid& grid,
                 const void** arguments) {
  if (context.dry_run || grid.blocks == 0 || !can_start_early(context)) return false;
  require(grid.blocks <= most_blocks(grid.threads), "no more thread blocks than a grid holds");
  cudaFunction_t function;
  check(cudaGetFuncBySymbol(&function, kernel), "finding a kernel");
  if (driver().attribute(function, CU_FUNC_ATTRIBUTE_PTX_VERSION) < 90) return false;
  if (grid.shared_bytes > kDefaultSharedBytes) reserve_shared(context, kernel, grid.shared_bytes);
  const Generated shape{0,
                        {uint32_t(grid.blocks), 1, 1},
                        {uint32_t(grid.threads), 1, 1},
                        uint32_t(grid.shared_bytes)};
  return launch_function(context, function, shape, Start::Early, arguments), true;
}

void Modules::reserve_shared(const void* kernel, size_t bytes) {
  size_t& reserved = reserved_[kernel];
  if (bytes <= reserved) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(bytes)),
        "reserving shared memory");
  reserved = bytes;
}

void reserve_shared(const Context& context, const void* kernel, size_t bytes) {
  context.modules->reserve_shared(kernel, bytes);
}

}  // namespace ft::gpu
