#pragma once

#include <memory>

#include "common/gpu_kernels.h"
#include "gpu/kernels.h"

namespace ft::gpu {

// A row-major [rows, columns] operand as a BLAS takes it.
struct Operand {
  const void* data;
  bool transposed;
  int64_t pitch, batch_stride;
};

// A dense copy in scratch memory.
Operand pack(const Context& context, const Strided<3>& x, int64_t batch, int64_t rows,
             int64_t columns);

// One that has no unit stride, or whose rows overlap, is copied first.
Operand describe(const Context& context, const Strided<3>& x, int64_t batch, int64_t rows,
                 int64_t columns);

// A device's handle to the vendor's library, made at first use, and what that has chosen.
class Blas {
 public:
  Blas();
  ~Blas();

  void multiply(const Context& context, const FusedMatmul& kernel);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ft::gpu
