// What a launch of compiled code needs from either vendor's runtime.
#include "gpu/modules.h"

namespace ft::gpu {

Modules::Function& Modules::function_of(const Generated& kernel) {
  require(size_t(kernel.function) < functions_.size(), "a kernel that has been loaded");
  Function& function = functions_[kernel.function];
  const auto& block = kernel.block;
  if (block[0] * block[1] * block[2] > uint32_t(function.most_threads)) {
    throw Error("INVALID_ARGUMENT", "this kernel's block must have at most ", function.most_threads,
                " threads, but got ", block[0] * block[1] * block[2]);
  }
  return function;
}

}  // namespace ft::gpu
