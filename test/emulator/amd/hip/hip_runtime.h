// The device's side of an emulated gfx942.
#pragma once

#include "amd/mfma.h"
#include "hip/hip_runtime_api.h"
#include "language.h"

#define HIP_VERSION_MAJOR 6

template <class T>
T __shfl_xor(T value, int lanes) {
  return emulator::from_lane(value, emulator::lane() ^ lanes);
}
inline uint64_t __ballot(bool holds) { return emulator::ballot(holds); }

inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __builtin_amdgcn_wave_barrier() { emulator::ballot(true); }
inline float __builtin_amdgcn_exp2f(float x) { return x < -126.f ? 0.f : exp2f(x); }
