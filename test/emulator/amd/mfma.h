// The matrix instructions. They go from each element of a matrix to its lane and register, as AMD's
// Matrix Instruction Calculator does, and share nothing with native/hip/mfma/trait.cuh.
//
//                    A[i][k]                   B[k][j]                   C and D[i][j]
//   16x16x16, lane   16 (k / 4) + i            16 (k / 4) + j            16 (i / 4) + j
//         register   k / 2 % 2, half k % 2     k / 2 % 2, half k % 2     i % 4
//   16x16x4, lane    16 k + i                  16 k + j                  as above
#pragma once

#include "language.h"

namespace emulator {

using Floats = float __attribute__((vector_size(16)));

enum class Format { F16, BF16, F32 };

struct MfmaRegisters {
  uint32_t a[2], b[2];
  float sums[4];
};

template <Format kFormat>
__attribute__((always_inline)) inline float mfma_element(const uint32_t* registers, int k) {
  if (kFormat == Format::F32) return bits_as<float>(registers[0]);
  const uint16_t half = registers[k / 2 % 2] >> 16 * (k % 2);
  return kFormat == Format::F16 ? float(bits_as<_Float16>(half))
                                : bits_as<float>(uint32_t(half) << 16);
}

// It touches only registers, and takes most of a test's time.
template <Format kFormat>
__attribute__((no_sanitize("address", "alignment"))) void mfma(MfmaRegisters* const* lanes) {
  constexpr int kDepth = kFormat == Format::F32 ? 4 : 16;
  float a[kDepth][16], b[kDepth][16];
  for (int k = 0; k < kDepth; ++k) {
    const int first_lane = kFormat == Format::F32 ? 16 * k : 16 * (k / 4);
    for (int i = 0; i < 16; ++i) a[k][i] = mfma_element<kFormat>(lanes[first_lane + i]->a, k);
    for (int j = 0; j < 16; ++j) b[k][j] = mfma_element<kFormat>(lanes[first_lane + j]->b, k);
  }
  for (int i = 0; i < 16; ++i) {
    float row[16];
    for (int j = 0; j < 16; ++j) row[j] = lanes[16 * (i / 4) + j]->sums[i % 4];
    for (int k = 0; k < kDepth; ++k) {
      for (int j = 0; j < 16; ++j) row[j] += a[k][i] * b[k][j];
    }
    for (int j = 0; j < 16; ++j) lanes[16 * (i / 4) + j]->sums[i % 4] = row[j];
  }
}

template <Format kFormat, class Operand>
Floats issue_mfma(Operand a, Operand b, Floats c, int cbsz, int abid, int blgp) {
  static_assert(sizeof(Operand) == (kFormat == Format::F32 ? 4 : 8));
  if (cbsz || abid || blgp) fail("an MFMA's broadcasts are not emulated");
  MfmaRegisters registers;
  std::memcpy(registers.a, &a, sizeof(a));
  std::memcpy(registers.b, &b, sizeof(b));
  std::memcpy(registers.sums, &c, sizeof(c));
  execute(reinterpret_cast<Instruction>(mfma<kFormat>), &registers);
  std::memcpy(&c, registers.sums, sizeof(c));
  return c;
}

}  // namespace emulator

#define __builtin_amdgcn_mfma_f32_16x16x16f16 emulator::issue_mfma<emulator::Format::F16>
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k emulator::issue_mfma<emulator::Format::BF16>
#define __builtin_amdgcn_mfma_f32_16x16x4f32 emulator::issue_mfma<emulator::Format::F32>
