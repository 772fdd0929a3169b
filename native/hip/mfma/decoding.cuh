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

  static constexpr int kSharedBytes = gpu::kLdsBytes, kMaxSlots = 1;
};

}  // namespace ft::portable::decoding
