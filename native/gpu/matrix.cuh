// A tensor of a generated kernel whose threads take runs of kWide neighbours from a matrix's rows.
#pragma once

#include "gpu/values.cuh"

namespace ft::gpu::values {

// Its rows are dense, unless `kByRow` gives each only one value. One that may not be aligned to 16
// bytes is tested as it is used.
template <class T, bool kByRow, bool kAligned>
struct Matrix {
  using Run = Pack<T, kWide>;

  // Held as words, so that two 16-bit elements share a register.
  struct Loaded {
    Conditional<kByRow, T, Pack<uint32_t, sizeof(Run) / 4>> stored;

    FT_DEVICE auto value() const { return widened(bit_cast<Conditional<kByRow, T, Run>>(stored)); }
  };

  T* data;
  int64_t pitch;

  FT_DEVICE T* at(int64_t row, int64_t column) const {
    return data + row * pitch + (kByRow ? 0 : column);
  }

  static FT_DEVICE bool is_aligned(const T* run) {
    return kAligned || reinterpret_cast<uintptr_t>(run) % alignof(Run) == 0;
  }

  static FT_DEVICE Loaded load(const T* from) {
    if constexpr (!kByRow) {
      if (!is_aligned(from)) {
        Run run;
#pragma unroll
        for (int i = 0; i < kWide; ++i) run[i] = from[i];
        return bit_cast<Loaded>(run);
      }
    }
    return *reinterpret_cast<const Loaded*>(from);
  }

  static FT_DEVICE void store(T* to, const Run& run) {
    if constexpr (sizeof(T) > 1) {
      if (is_aligned(to)) return store_words(to, bit_cast<Pack<uint32_t, sizeof(Run) / 4>>(run));
    }
#pragma unroll
    for (int i = 0; i < kWide; ++i) to[i] = run[i];
  }
};

}  // namespace ft::gpu::values
