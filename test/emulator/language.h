// What CUDA and HIP both add to C++. One fiber runs at a time, so every access is atomic.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <utility>

#include "workgroup.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// The one storage class that is static in a function and may also follow `extern`.
#define __shared__ thread_local

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

namespace emulator {

template <class To, class From>
To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

inline int lane() { return (threadIdx.x + blockDim.x * threadIdx.y) % kLanes; }

template <class T>
T from_lane(T value, int source) {
  struct Operands {
    T given, taken;
    int source;
  };
  const auto shuffle = +[](Operands* const* lanes) {
    for (int i = 0; i < kLanes; ++i) lanes[i]->taken = lanes[lanes[i]->source]->given;
  };
  return together(Operands{value, {}, source % kLanes}, shuffle).taken;
}

inline uint64_t ballot(bool holds) {
  const auto vote = +[](uint64_t* const* lanes) {
    uint64_t mask = 0;
    for (int i = 0; i < kLanes; ++i) mask |= *lanes[i] << i;
    for (int i = 0; i < kLanes; ++i) *lanes[i] = mask;
  };
  return together<uint64_t>(holds, vote);
}

}  // namespace emulator

inline void __syncthreads() { emulator::barrier(); }
inline bool __syncthreads_or(bool holds) { return emulator::barrier(holds) > 0; }
inline bool __syncthreads_and(bool holds) { return emulator::barrier(!holds) == 0; }
inline void __threadfence() {}

template <class T>
T atomicAdd(T* sum, T term) {
  return std::exchange(*sum, *sum + term);
}
inline int atomicMin(int* place, int value) {
  return std::exchange(*place, value < *place ? value : *place);
}
inline int atomicMax(int* place, int value) {
  return std::exchange(*place, value > *place ? value : *place);
}
template <class T>
T atomicExch(T* place, T value) {
  return std::exchange(*place, value);
}
inline int32_t atomicCAS(int32_t* place, int32_t expected, int32_t value) {
  return std::exchange(*place, *place == expected ? value : *place);
}
inline uint32_t atomicInc(uint32_t* count, uint32_t highest) {
  return std::exchange(*count, *count >= highest ? 0 : *count + 1);
}

template <class T>
void __stwb(T* to, T value) {
  *to = value;
}
template <class T>
T __ldg(const T* from) {
  return *from;
}

inline float __uint_as_float(uint32_t bits) { return emulator::bits_as<float>(bits); }
inline uint32_t __float_as_uint(float value) { return emulator::bits_as<uint32_t>(value); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t(a) * b >> 32; }

#define __expf expf  // glibc declares that name, and does not export it.
inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
