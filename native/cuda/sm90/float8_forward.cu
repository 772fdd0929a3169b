#include "cuda/sm90/attention.h"
#include "cuda/sm90/float8_variant.cuh"
#include "cuda/sm90/launch_forward.cuh"

void ft::sm90::float8_forward(const gpu::Context& context, const AttentionForward& problem) {
  std::max(problem.head_dim, problem.value_dim) <= 128
      ? launch_forward<Float8, Float8Shape<128>, Float8Variant>(context, problem)
      : launch_forward<Float8, Float8Shape<256>, Float8Variant>(context, problem);
}
