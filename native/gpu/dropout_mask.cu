#include "gpu/dropout_mask.h"
#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

__global__ void draw_mask(const DropoutMask kernel) { kernel.draw_span(thread_index()); }

}  // namespace

void run(const Context& context, const DropoutMask& kernel) {
  launch(context, draw_mask, thread_for_each(ceil_div(kernel.count, DropoutMask::kSpan)), kernel);
}

}  // namespace ft::gpu
