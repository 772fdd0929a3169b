#include "cuda/grouped/chips.h"
#include "cuda/mma/traits.cuh"
#include "gpu/grouped/portable.cuh"

namespace ft::grouped {

void on_turing(const gpu::Context& context, const Problem& p) {
  p.dtype == DType::Float16 ? launch_portable<mma::Turing<gpu::Float16>>(context, p)
                            : launch_portable<mma::Turing<gpu::BFloat16>>(context, p);
}

}  // namespace ft::grouped
