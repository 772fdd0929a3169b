#pragma once

#include <memory>

#include "common/gpu_kernels.h"
#include "gpu/kernels.h"

namespace ft::gpu {

// A device's cuBLASLt handle, made at first use, and the algorithms that it has chosen.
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
