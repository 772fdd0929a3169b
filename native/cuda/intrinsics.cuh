// CUDA's spelling of what the shared kernels need, ahead of time and at run time.
#pragma once

#include "common/float8.h"
#include "common/portable.h"

#ifndef __CUDACC_RTC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

// A kernel parameter that is indexed where it lies, and not copied to each thread.
#define FT_GRID_CONSTANT __grid_constant__

namespace ft::gpu {

inline constexpr int kWarpSize = 32;

using ft::Float8;

#ifndef __CUDACC_RTC__
using Float16 = __half;
using BFloat16 = __nv_bfloat16;
#else
// NVRTC may be installed without the toolkit's headers. These two only store: arithmetic is in
// float.
struct Float16 {
  uint16_t bits;

  Float16() = default;
  FT_DEVICE Float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  FT_DEVICE operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  FT_DEVICE BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t word = __float_as_uint(value);
    bits = value == value ? (word + 0x7fff + (word >> 16 & 1)) >> 16 : 0x7fff;
#endif
  }
  FT_DEVICE operator float() const { return __uint_as_float(uint32_t(bits) << 16); }
};
#endif

FT_DEVICE void sync_warp() { __syncwarp(); }

// A bit for each lane.
using LaneMask = uint32_t;
FT_DEVICE LaneMask lanes_where(bool holds) { return __ballot_sync(~0u, holds); }
FT_DEVICE int count_lanes(LaneMask lanes) { return __popc(lanes); }

template <class T>
FT_DEVICE T shuffle_xor(T value, int lanes) {
  return __shfl_xor_sync(~0u, value, lanes);
}

FT_DEVICE uint64_t shuffle(uint64_t value, int lane) { return __shfl_sync(~0u, value, lane); }

// a b + c, for two values of a 16-bit type in each word. It needs Ampere or later.
template <class T>
FT_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (kIsSame<T, Float16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// The same address. The compiler cannot merge the sum that made it with later ones.
FT_DEVICE const void* opaque_address(const void* address) {
  asm("mov.u64 %0, %0;" : "+l"(address));
  return address;
}

// Of 8 bytes or a multiple of 16, to global memory. Within a loop, nvcc splits a plain assignment
// into a store for each word.
template <class Words>
FT_DEVICE void store_words(void* to, const Words& words) {
  if constexpr (sizeof(Words) == 8) {
    __stwb(static_cast<uint64_t*>(to), bit_cast<uint64_t>(words));
  } else {
#pragma unroll
    for (int i = 0; i < sizeof(Words) / 4; i += 4)
      __stwb(static_cast<uint4*>(to) + i / 4,
             uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
  }
}

// Asks L2 for the line. That is safe whatever may yet write it.
FT_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The two halves of `Start::Early`, in gpu/context.h.
FT_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FT_DEVICE void await_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

}  // namespace ft::gpu

#ifdef __CUDACC_RTC__
// The few of the toolkit's conversions that attention calls.
FT_DEVICE ft::gpu::Float16 __ushort_as_half(uint16_t bits) {
  return ft::bit_cast<ft::gpu::Float16>(bits);
}
FT_DEVICE float __half2float(ft::gpu::Float16 value) { return value; }
FT_DEVICE uint16_t __bfloat16_as_ushort(ft::gpu::BFloat16 value) { return value.bits; }

FT_DEVICE uint32_t __floats2half2_rn(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return uint32_t(ft::gpu::Float16(high).bits) << 16 | ft::gpu::Float16(low).bits;
#endif
}

FT_DEVICE uint32_t __floats2bfloat162_rn(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return uint32_t(ft::gpu::BFloat16(high).bits) << 16 | ft::gpu::BFloat16(low).bits;
#endif
}
#endif
