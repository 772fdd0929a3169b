#include "cuda/sm90/attention.h"
#include "cuda/sm90/bias_variant.cuh"
#include "cuda/sm90/launch_backward.cuh"

void ft::sm90::bias_backward(const gpu::Context& context, const AttentionBackward& given) {
  AttentionBackward problem = given;
  align_bias(context, problem);
  backward_as<BiasVariant>(context, problem);
}
