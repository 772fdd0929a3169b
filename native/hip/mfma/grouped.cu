#include "gpu/grouped/portable.cuh"
#include "hip/mfma/trait.cuh"

namespace ft::grouped {

void multiply(const gpu::Context& context, const Problem& p) {
  if (p.dtype == DType::Float32) return launch_portable<mma::Mfma<float>>(context, p);
  p.dtype == DType::Float16 ? launch_portable<mma::Mfma<gpu::Float16>>(context, p)
                            : launch_portable<mma::Mfma<gpu::BFloat16>>(context, p);
}

}  // namespace ft::grouped
