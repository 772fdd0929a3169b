#include "cuda/sm90/attention.h"
#include "cuda/sm90/bias_variant.cuh"
#include "cuda/sm90/launch_forward.cuh"

void ft::sm90::bias_forward(const gpu::Context& context, const AttentionForward& given) {
  AttentionForward problem = given;
  align_bias(context, problem);
  forward_as<BiasVariant>(context, problem);
}
