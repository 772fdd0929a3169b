#include "gpu/attention/paths.h"

#include "cuda/mma/families.h"

namespace ft::portable {
namespace {

template <class Problem>
void run_family(const gpu::Context& context, const Problem& p) {
  if (p.mods) return mma::modded(context, p);
  const bool turing = p.path == AttentionPath::PortableSm75;
  if (p.dtype == DType::Float16) {
    turing ? mma::turing_float16(context, p) : mma::ampere_float16(context, p);
  } else if (p.dtype == DType::BFloat16) {
    turing ? mma::turing_bfloat16(context, p) : mma::ampere_bfloat16(context, p);
  } else {
    turing ? mma::turing_float32(context, p) : mma::ampere_float32(context, p);
  }
}

}  // namespace

void forward(const gpu::Context& context, const AttentionForward& problem) {
  run_family(context, problem);
}

void backward(const gpu::Context& context, const AttentionBackward& problem) {
  run_family(context, problem);
}

}  // namespace ft::portable
