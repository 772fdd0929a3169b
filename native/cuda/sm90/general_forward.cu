#include "cuda/sm90/attention.h"
#include "cuda/sm90/general_variant.cuh"
#include "cuda/sm90/launch_forward.cuh"

void ft::sm90::general_forward(const gpu::Context& context, const AttentionForward& problem) {
  forward_as<GeneralVariant>(context, problem);
}
