// The vendor's runtime, under the names that the shared GPU code uses.
#pragma once

#include "common/error.h"

#ifdef __HIP_PLATFORM_AMD__
#include "hip/shim.h"
#else
#include "cuda/shim.h"
#endif

namespace ft::gpu {

using Stream = GPU(Stream_t);
using Event = GPU(Event_t);

inline void check(GPU(Error_t) status, const char* doing) {
  if (status == GPU(Success)) return;
  (void)GPU(GetLastError)();  // Or the next launch would report it again.
  const char* code = status == GPU(ErrorMemoryAllocation) ? "OUT_OF_MEMORY" : "DEVICE_ERROR";
  throw Error(code, kVendor, " failed while ", doing, ": ", GPU(GetErrorString)(status));
}

}  // namespace ft::gpu
