#include "cuda/grouped/chips.h"
#include "cuda/mma/fma.cuh"
#include "gpu/grouped/portable.cuh"

namespace ft::grouped {

void multiply(const gpu::Context& context, const Problem& p) {
  // As in the library's products, float32 stays off the tensor cores, which would lose infinities.
  if (p.dtype == DType::Float32) return launch_portable<mma::TuringFma<float>>(context, p);
  // A tensor map cannot be empty.
  if (context.capability == 90 && p.k > 0) return on_hopper(context, p);
  context.capability >= 80 ? on_ampere(context, p) : on_turing(context, p);
}

}  // namespace ft::grouped
