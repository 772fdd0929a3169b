#include "cuda/sm90/attention.h"
#include "cuda/sm90/float8_variant.cuh"
#include "cuda/sm90/launch_forward.cuh"

namespace ft::sm90 {
namespace {

template <class Base>
void launch_over(const gpu::Context& context, const AttentionForward& problem) {
  std::max(problem.head_dim, problem.value_dim) <= 128
      ? launch_forward<Float8, Float8Shape<128>, Float8Variant<Base>>(context, problem)
      : launch_forward<Float8, Float8Shape<256>, Float8Variant<Base>>(context, problem);
}

}  // namespace

void float8_forward(const gpu::Context& context, const AttentionForward& problem) {
  (problem.is_ragged() ? launch_over<GeneralVariant> : launch_over<PlainVariant>)(context, problem);
}

}  // namespace ft::sm90
