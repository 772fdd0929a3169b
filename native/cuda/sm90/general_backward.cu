#include "cuda/sm90/attention.h"
#include "cuda/sm90/general_variant.cuh"
#include "cuda/sm90/launch_backward.cuh"

void ft::sm90::general_backward(const gpu::Context& context, const AttentionBackward& problem) {
  backward_as<GeneralVariant>(context, problem);
}
