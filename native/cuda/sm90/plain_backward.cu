#include "cuda/sm90/attention.h"
#include "cuda/sm90/launch_backward.cuh"
#include "cuda/sm90/plain_variant.cuh"

void ft::sm90::plain_backward(const gpu::Context& context, const AttentionBackward& problem) {
  backward_as<PlainVariant>(context, problem);
}
