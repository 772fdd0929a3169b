#pragma once

#include <cuda.h>

#include "gpu/runtime.h"

namespace ft::gpu {

// Asking the runtime for it spares the addon a link to the driver, so it loads where there is none.
template <class Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr),
        "looking up a function of the driver");
  return reinterpret_cast<Function*>(address);
}

#define FT_DRIVER_FUNCTION(name) ::ft::gpu::driver_function<decltype(name)>(#name)

}  // namespace ft::gpu
