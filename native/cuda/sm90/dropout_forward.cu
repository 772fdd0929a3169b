#include "cuda/sm90/attention.h"
#include "cuda/sm90/dropout.cuh"
#include "cuda/sm90/launch_forward.cuh"

void ft::sm90::dropout_forward(const gpu::Context& context, const AttentionForward& problem) {
  forward_as<DropoutVariant>(context, problem);
}
