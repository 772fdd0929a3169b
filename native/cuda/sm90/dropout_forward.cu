#include "cuda/sm90/attention.h"
#include "cuda/sm90/launch.cuh"

void ft::sm90::dropout_forward(const gpu::Context& context, const AttentionForward& problem) {
  forward_as<DropoutVariant>(context, problem);
}
