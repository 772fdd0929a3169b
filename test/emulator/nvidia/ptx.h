// The instructions that native/cuda/mma writes as inline PTX, with the fragment layouts of the PTX
// manual. rewrite.mjs turns each `asm` into a call of its first word, with its text and operands.
#pragma once

#include "language.h"

namespace emulator::ptx {

inline void ex2(const char*, float& result, float x) { result = x < -126.f ? 0.f : exp2f(x); }
inline void red(const char*, float* sum, float term) { *sum += term; }
inline void ld(const char*, uint32_t& value, const uint32_t* from) { value = *from; }
inline void atom(const char*, uint32_t& former, uint32_t* count, uint32_t highest) {
  former = atomicInc(count, highest);
}
inline void griddepcontrol(const char*) {}
inline void createpolicy(const char*, uint64_t& policy) { policy = 0; }

inline void mov(const char*, const void*) {}
inline void prefetch(const char*, const void*) {}

inline void prmt(const char*, uint32_t& result, uint32_t a, uint32_t b, uint32_t choices) {
  result = 0;
  for (int i = 0; i < 4; ++i, choices >>= 4) {
    const int8_t byte = (uint64_t(b) << 32 | a) >> 8 * (choices & 7);
    result |= uint32_t(uint8_t(choices & 8 ? byte >> 7 : byte)) << 8 * i;
  }
}

// Of pairs of float16 or bfloat16.
inline void fma(const char* text, uint32_t& result, uint32_t a, uint32_t b, uint32_t c) {
  const bool bf16 = std::strstr(text, ".bf16");
  result = 0;
  for (const int shift : {0, 16}) {
    const auto half = [&](uint32_t pair) {
      return bf16 ? bits_as<float>(pair >> shift << 16)
                  : float(bits_as<_Float16>(uint16_t(pair >> shift)));
    };
    const float exact = fmaf(half(a), half(b), half(c));
    const uint32_t bits = bits_as<uint32_t>(exact), nearest = bits + 0x7fff + (bits >> 16 & 1);
    result |= (bf16 ? nearest >> 16 : bits_as<uint16_t>(_Float16(exact))) << shift;
  }
}

// cp.async. Its destination holds NaN until it is awaited, so a missing wait shows.
inline void cp(const char* text, uint32_t address, const void* from, int bytes, uint64_t = 0) {
  char* const to = dynamic_shared() + address;
  const size_t size = std::strstr(text, ", 4, ") ? 4 : 16;
  if (address % size || (bytes && reinterpret_cast<uintptr_t>(from) % size))
    fail("cp.async was given a misaligned address");
  // Like compute-sanitizer, this counts all of a partial copy's source as read.
  if (bytes) std::memcpy(to, from, size);
  std::memset(to, 0xff, size);
  copies_in_flight().back().push_back({to, from, size_t(bytes), size});
}

// cp.async.commit_group
inline void cp(const char*) { copies_in_flight().emplace_back(); }

// cp.async.wait_group
inline void cp(const char*, size_t pending) {
  for (auto& groups = copies_in_flight(); groups.size() > pending + 1;
       groups.erase(groups.begin())) {
    for (const auto& [to, from, bytes, size] : groups.front()) {
      std::memset(to, 0, size);
      std::memcpy(to, from, bytes);
    }
  }
}

struct LoadRegisters {
  const char* text;
  uint32_t address, matrices[4];
};

// Lanes 8m to 8m + 7 name the rows of matrix m. Lane 4g + t takes columns 2t and 2t + 1 of row g.
inline void load_matrices(LoadRegisters* const* lanes) {
  const bool transposed = std::strstr(lanes[0]->text, ".trans");
  for (int m = 0; m < 4; ++m) {
    uint16_t rows[8][8];
    for (int row = 0; row < 8; ++row) {
      const uint32_t address = lanes[8 * m + row]->address;
      if (address % 16) fail("ldmatrix was given a misaligned row");
      std::memcpy(rows[row], dynamic_shared() + address, 16);
    }
    for (int lane = 0; lane < 32; ++lane) {
      const int g = lane / 4, t = lane % 4;
      const auto at = [&](int column) -> uint32_t {
        return transposed ? rows[column][g] : rows[g][column];
      };
      lanes[lane]->matrices[m] = at(2 * t) | at(2 * t + 1) << 16;
    }
  }
}

inline void ldmatrix(const char* text, uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d,
                     uint32_t address) {
  const LoadRegisters after = together(LoadRegisters{text, address, {}}, load_matrices);
  a = after.matrices[0], b = after.matrices[1], c = after.matrices[2], d = after.matrices[3];
}

struct MmaRegisters {
  const char* text;
  int steps;  // Along the depth: each has two of A's registers and one of B's.
  uint32_t a[4], b[2];
  float sums[4];
};

// Lane 4g + t holds rows g and g + 8 of A and of the sums, and column g of B. In each step it has
// the t-th register's worth of the depth, and of the sums it has columns 2t and 2t + 1.
__attribute__((no_sanitize("address", "alignment"))) inline void multiply(
    MmaRegisters* const* lanes) {
  const bool tf32 = std::strstr(lanes[0]->text, ".tf32"),
             bf16 = std::strstr(lanes[0]->text, ".bf16");
  const int packed = tf32 ? 1 : 2, depth = lanes[0]->steps * 4 * packed;
  const auto element = [=](uint32_t word, int k) {
    if (tf32) return bits_as<float>(word >> 13 << 13);
    const uint16_t half = word >> 16 * (k % 2);
    return bf16 ? bits_as<float>(uint32_t(half) << 16) : float(bits_as<_Float16>(half));
  };
  float a[16][16], b[8][16];
  for (int k = 0; k < depth; ++k) {
    const int t = k / packed % 4, step = k / packed / 4;
    for (int i = 0; i < 16; ++i) a[i][k] = element(lanes[4 * (i % 8) + t]->a[2 * step + i / 8], k);
    for (int j = 0; j < 8; ++j) b[j][k] = element(lanes[4 * j + t]->b[step], k);
  }
  for (int i = 0; i < 16; ++i) {
    for (int j = 0; j < 8; ++j) {
      float sum = 0.f;
      for (int k = 0; k < depth; ++k) sum += a[i][k] * b[j][k];
      lanes[4 * (i % 8) + j / 2]->sums[i / 8 * 2 + j % 2] += sum;
    }
  }
}

// m16n8k16, or m16n8k8 in tf32.
inline void mma(const char* text, float& c0, float& c1, float& c2, float& c3, uint32_t a0,
                uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1, int steps = 2) {
  const MmaRegisters after =
      together(MmaRegisters{text, steps, {a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}}, multiply);
  c0 = after.sums[0], c1 = after.sums[1], c2 = after.sums[2], c3 = after.sums[3];
}

// m16n8k8 in f16.
inline void mma(const char* text, float& c0, float& c1, float& c2, float& c3, uint32_t a0,
                uint32_t a1, uint32_t b0) {
  mma(text, c0, c1, c2, c3, a0, a1, 0, 0, b0, 0, 1);
}

}  // namespace emulator::ptx
