// Loading and launching code that was compiled at run time.
#include "gpu/modules.h"

#include "hip/lds.h"

namespace ft::gpu {
namespace {

int attribute(hipFunction_t function, hipFunction_attribute which) {
  int value;
  check(hipFuncGetAttribute(&value, which, function), "describing a kernel");
  return value;
}

void expect_lds(size_t bytes, size_t most) {
  if (bytes <= most) return;
  throw Error("INVALID_ARGUMENT", "this kernel may ask for at most ", most,
              " bytes of shared memory, but got ", bytes);
}

}  // namespace

Modules::~Modules() {
  for (void* module : modules_) (void)hipModuleUnload(hipModule_t(module));
}

std::vector<LoadedKernel> Modules::load(const std::string& image,
                                        const std::vector<std::string>& entries) {
  hipModule_t module;
  check(hipModuleLoadData(&module, image.data()), "loading compiled code");
  modules_.push_back(module);
  std::vector<LoadedKernel> kernels;
  for (const std::string& entry : entries) {
    hipFunction_t function;
    check(hipModuleGetFunction(&function, module, entry.c_str()), "finding a kernel");
    kernels.push_back(
        {int32_t(functions_.size()), attribute(function, HIP_FUNC_ATTRIBUTE_NUM_REGS)});
    functions_.push_back(
        {function, attribute(function, HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
         uint32_t(kLdsBytes - attribute(function, HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES))});
  }
  return kernels;
}

void Modules::launch(const Context& context, const Generated& kernel, const void* whole, Start) {
  const Function& function = function_of(kernel);
  const auto &grid = kernel.grid, &block = kernel.block;
  expect_lds(kernel.shared_bytes, function.reserved_bytes);
  for (int dim = 0; dim < 3; ++dim)
    require(grid[dim] <= most_blocks(block[dim]), "fewer than 2^32 threads along a grid");
  if (context.dry_run || !(grid[0] && grid[1] && grid[2])) return;

  size_t bytes = kernel.parameters.size();
  void* extra[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, const_cast<char*>(kernel.parameters.data()),
                   HIP_LAUNCH_PARAM_BUFFER_SIZE, &bytes, HIP_LAUNCH_PARAM_END};
  check(
      hipModuleLaunchKernel(hipFunction_t(function.handle), grid[0], grid[1], grid[2], block[0],
                            block[1], block[2], kernel.shared_bytes, context.stream,
                            whole ? const_cast<void**>(&whole) : nullptr, bytes ? extra : nullptr),
      "launching a compiled kernel");
}

bool start_early(const Context&, const void*, const Grid&, const void**) { return false; }

void reserve_shared(const Context&, const void*, size_t bytes) { expect_lds(bytes, kLdsBytes); }

}  // namespace ft::gpu
