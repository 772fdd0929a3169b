// What the decoding kernels need to know of AMD's chips. gpu/attention/decode/shape.cuh states the
// interface.
#pragma once

#include "hip/mfma/trait.cuh"

namespace ft::portable::decoding {

// Its copies cannot run ahead, so one slot is all that it can use.
struct Cdna {
  template <class T>
  using Mma = mma::Mfma<T>;

  struct CacheCopier : mma::RegisterCopies {
    FT_DEVICE explicit CacheCopier(bool) {}
  };

  struct Counter {
    static FT_DEVICE uint32_t increment(uint32_t* count, uint32_t highest) {
      __threadfence();
      const uint32_t former = atomicInc(count, highest);
      return __threadfence(), former;
    }

    static FT_DEVICE uint32_t read(const volatile uint32_t* count) {
      const uint32_t value = *count;
      return __threadfence(), value;
    }
  };

  static constexpr int kSharedBytes = gpu::kLdsBytes, kMaxSlots = 1;
};

}  // namespace ft::portable::decoding
