// AMD's chips leave skinny products to rocBLAS and to gpu/quantized.cu.
#include "gpu/skinny.h"

namespace ft::gpu {

bool vendor::has_kernel_for(const Context&, const SkinnyProducts&) { return false; }

void vendor::multiply(const Context&, const SkinnyProducts&) {
  throw Error("NOT_SUPPORTED", "this GPU has no kernel for skinny products");
}

}  // namespace ft::gpu
