#pragma once

#include "common/gpu_kernels.h"
#include "gpu/report.cuh"

namespace ft::gpu {

// The row of the table that the index names, or null after a fault.
template <class T>
FT_DEVICE T* target_of(const StoreRow& kernel, Fault* fault) {
  const int32_t index = *kernel.index;
  if (index >= 0 && index < kernel.rows)
    return static_cast<T*>(kernel.table) + index * kernel.pitch;
  return report(fault, {Fault::Index, index, kernel.rows}), nullptr;
}

}  // namespace ft::gpu
