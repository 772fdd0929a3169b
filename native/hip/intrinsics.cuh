// HIP's spelling of what the shared kernels need, ahead of time and at run time.
#pragma once

#ifndef __HIPCC_RTC__
#include <hip/hip_runtime.h>

// ROCm 5's __syncthreads calls this, and later device libraries no longer define it.
#if HIP_VERSION_MAJOR < 6
extern "C" __device__ inline void __atomic_work_item_fence(__cl_mem_fence_flags, __memory_order,
                                                           __memory_scope scope) {
  if (scope == __memory_scope_work_group)
    return __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
  if (scope == __memory_scope_device) return __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
}
#endif
#endif

#include "common/float8.h"
#include "common/portable.h"

// Kernel parameters always stay where they lie.
#define FT_GRID_CONSTANT

namespace ft::gpu {

// Every CDNA chip's wavefront.
inline constexpr int kWarpSize = 64;

using ft::Float8;

// ROCm's own types differ between releases. These two only store: arithmetic is in float.
struct Float16 {
  _Float16 stored;

  Float16() = default;
  FT_DEVICE Float16(float value) : stored(value) {}
  FT_DEVICE operator float() const { return stored; }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  FT_DEVICE BFloat16(float value) : bits(rounded_to_bfloat16(value)) {}
  FT_DEVICE operator float() const { return __uint_as_float(uint32_t(bits) << 16); }

 private:
  static FT_DEVICE uint16_t rounded_to_bfloat16(float value) {
    const uint32_t word = __float_as_uint(value);
    return value == value ? (word + 0x7fff + (word >> 16 & 1)) >> 16 : 0x7fff;
  }
};

template <class Words>
FT_DEVICE void store_words(void* to, const Words& words) {
  *static_cast<Words*>(to) = words;
}

// A wavefront's lanes run in step, so this only keeps the compiler from moving memory accesses.
FT_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// A bit for each lane.
using LaneMask = uint64_t;
FT_DEVICE LaneMask lanes_where(bool holds) { return __ballot(holds); }
FT_DEVICE int count_lanes(LaneMask lanes) { return __builtin_popcountll(lanes); }

template <class T>
FT_DEVICE T shuffle_xor(T value, int lanes) {
  return __shfl_xor(value, lanes);
}

FT_DEVICE uint64_t shuffle(uint64_t value, int lane) {
  const int apart = lane ^ threadIdx.x % kWarpSize;
  return uint64_t(shuffle_xor(uint32_t(value >> 32), apart)) << 32 |
         shuffle_xor(uint32_t(value), apart);
}

FT_DEVICE const void* opaque_address(const void* address) { return address; }

// No kernel starts early here.
FT_DEVICE void prefetch(const void*) {}
FT_DEVICE void admit_next_kernel() {}
FT_DEVICE void await_last_kernel() {}

}  // namespace ft::gpu
