#include "cuda/sm90/attention.h"
#include "cuda/sm90/dropout.cuh"
#include "cuda/sm90/launch_backward.cuh"

void ft::sm90::dropout_backward(const gpu::Context& context, const AttentionBackward& problem) {
  backward_as<DropoutVariant>(context, problem);
}
