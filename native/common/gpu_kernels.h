// The launches that only a GPU takes. common/kernels.h has the conventions.
#pragma once

#include "common/collective.h"
#include "common/kernels.h"

namespace ft {

// A kernel that was compiled at run time. Its tensors lie within their storages, but that it keeps
// to them is up to its source.
struct Generated {
  int32_t function;  // From Device::load_kernels.
  uint32_t grid[3], block[3], shared_bytes;
  std::vector<char> parameters;  // Each at its natural alignment.
  int32_t fault_offset = -1;     // Where among them the device's Fault* goes, if anywhere.
  bool starts_early = false;     // As gpu/context.h says.

  // A matrix with dense rows, and where among the parameters its tensor map goes.
  struct Mapped {
    static constexpr size_t kBytes = 128, kAlignment = 64;

    Array elements;
    int64_t pitch;
    int32_t rows, columns, offset;
  };
  std::vector<Mapped> maps;
};

// out = activation(a b + bias), in the product's own kernel. `out` may be float where the operands
// are not.
struct FusedMatmul : Matmul {
  Activation activation;
  Array before;  // Optional, with GeluTanh: what the activation was given.
  // For float8 operands, as in Float8Blocks.
  const float *a_scales = nullptr, *b_scales = nullptr;
  bool a_has_squares = false;  // Or else `b` has.
};

// A norm that the products after it may take on, as gpu/skinny.h says. They sum in another order.
struct FusedNorm : Norm {};

// table[*index] = row, in 16-bit elements. An index outside the `rows` is a Fault::Index.
struct StoreRow {
  Array row;
  void* table;
  const int32_t* index;
  int64_t rows, pitch, width;
};

#define FT_GPU_KERNELS(X) X(Generated) X(FusedMatmul) X(FusedNorm) X(StoreRow) X(Collective)

}  // namespace ft
