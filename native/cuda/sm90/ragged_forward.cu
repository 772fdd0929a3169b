#include "cuda/sm90/attention.h"
#include "cuda/sm90/launch_forward.cuh"
#include "cuda/sm90/ragged_variant.cuh"

void ft::sm90::ragged_forward(const gpu::Context& context, const AttentionForward& problem) {
  forward_as<RaggedVariant>(context, problem);
}
